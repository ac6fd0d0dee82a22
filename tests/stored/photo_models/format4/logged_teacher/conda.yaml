channels:
- conda-forge
dependencies:
- python=3.14.8
- pip
- pip:
  - mlflow==3.19.0
  - torch==2.16.0
  - numpy==2.6.0
name: mlflow-env
