"""The LiteRT bundle: conversion from ONNX, integer quantisation, and the files that are copied into it."""
