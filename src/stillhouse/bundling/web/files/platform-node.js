// Reading and decoding in Node.js. sharp only decodes, since its resizing differs from training's.

import sharp from "sharp";

export { readFile as readBytes } from "node:fs/promises";

/** Returns upright sRGB pixels as RGBA, for a file's `bytes`. */
export async function decodeImage(bytes, { bit_depth: bitDepth, max_pixels: maxPixels }) {
  if (!(bytes instanceof Uint8Array)) throw new TypeError("image must be a path, a Blob, bytes or RGBA pixels.");
  const image = sharp(bytes, { autoOrient: true, failOn: "truncated", limitInputPixels: maxPixels }).ensureAlpha();
  if (bitDepth === 16 || (await image.metadata()).depth !== "ushort") {
    const { data, info } = await image.toColourspace("srgb").raw().toBuffer({ resolveWithObject: true });
    return { data, width: info.width, height: info.height };
  }
  const { data, info } = await image.toColourspace("rgb16").raw({ depth: "ushort" }).toBuffer({ resolveWithObject: true });
  const levels = new Uint16Array(data.buffer, data.byteOffset, data.length / 2);
  const scaleLevel = (level, index) => level >> (index % 4 === 3 ? 8 : bitDepth - 8); // alpha uses all 16 bits
  return { data: Uint8ClampedArray.from(levels, scaleLevel), width: info.width, height: info.height };
}
