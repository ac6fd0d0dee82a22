// Reading and decoding in a page or a worker.

const MAX_CANVAS_PIXELS = 2 ** 22; // Safari limits a canvas's area, so large images are read in strips
const PNG_BIT_DEPTH_OFFSET = 24;

export async function readBytes(location) {
  const response = await fetch(location);
  if (!response.ok) throw new Error(`${location} could not be fetched: HTTP ${response.status}.`);
  return new Uint8Array(await response.arrayBuffer());
}

/** Returns upright sRGB pixels as RGBA, for a file's bytes or for anything that a canvas can draw. */
export async function decodeImage(source, { bit_depth: bitDepth, max_pixels: maxPixels }) {
  const isFile = source instanceof Uint8Array;
  if (isFile && bitDepth < 16 && source[0] === 0x89 && source[PNG_BIT_DEPTH_OFFSET] === 16) {
    throw new Error(`Browsers discard the low bits of a 16-bit PNG, and this model has bit_depth=${bitDepth}.`);
  }
  const bitmap = await createImageBitmap(isFile ? new Blob([source]) : source);
  try {
    const { width, height } = bitmap;
    if (width * height > maxPixels) throw new Error(`${width} × ${height} pixels exceed max_pixels=${maxPixels}.`);
    const stripHeight = Math.min(Math.ceil(MAX_CANVAS_PIXELS / width), height);
    const context = new OffscreenCanvas(width, stripHeight).getContext("2d", { willReadFrequently: true });
    context.globalCompositeOperation = "copy";
    const data = new Uint8ClampedArray(width * height * 4);
    for (let top = 0; top < height; top += stripHeight) {
      context.drawImage(bitmap, 0, -top);
      data.set(context.getImageData(0, 0, width, Math.min(stripHeight, height - top)).data, top * width * 4);
    }
    return { data, width, height };
  } finally {
    bitmap.close();
  }
}
