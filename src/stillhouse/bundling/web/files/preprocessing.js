// Turns decoded pixels into the model's input with Pillow's arithmetic, as in training. A canvas resizes differently,
// which changes labels. An image here is { data, width, height, channels }, with interleaved 8-bit channels.

const PRECISION_BITS = 22; // of the fixed-point filter weights

const computeSinc = (x) => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

const FILTERS = {
  box: { support: 0.5, getWeight: (x) => (x > -0.5 && x <= 0.5 ? 1 : 0) },
  bilinear: { support: 1, getWeight: (x) => Math.max(1 - Math.abs(x), 0) },
  hamming: {
    support: 1,
    getWeight: (x) => (Math.abs(x) < 1 ? computeSinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x)) : 0),
  },
  bicubic: {
    support: 2,
    getWeight(offset) {
      const x = Math.abs(offset);
      return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
    },
  },
  lanczos: { support: 3, getWeight: (x) => (Math.abs(x) < 3 ? computeSinc(x) * computeSinc(x / 3) : 0) },
};

/** Returns the float32 input, channels × height × width in [0, 1], for RGBA `pixels` and the content of model.json. */
export function preprocessPixels(pixels, metadata, { isJpeg = false } = {}) {
  const [channels, height, width] = metadata.input_shape;
  const [, decodeHeight, decodeWidth] = metadata.decode_shape;
  let image = compositeOnWhite(pixels, isJpeg ? getJpegScale(pixels, metadata.jpeg_draft_side) : 1);
  if (channels === 1) image = convertToGray(image);
  const box = getCropBox(image, decodeWidth, decodeHeight, metadata.framing);
  image = resizeImage(image, decodeWidth, decodeHeight, metadata.framing.interpolation, box);
  const { data } = resizeImage(image, width, height, "bilinear", [0, 0, decodeWidth, decodeHeight]);

  const input = new Float32Array(data.length);
  for (let channel = 0, index = 0; channel < channels; channel++) {
    for (let source = channel; source < data.length; source += channels) input[index++] = data[source] / 255;
  }
  return input;
}

/** Training decodes a large JPEG at 1/2, 1/4 or 1/8 of its size, which is close to averaging blocks of pixels. */
function getJpegScale({ width, height }, draftSide) {
  return [8, 4, 2].find((scale) => Math.min(width, height) >= scale * draftSide) ?? 1;
}

/** Returns RGB pixels, each the mean of a block of `scale` × `scale` RGBA pixels on a white background. */
function compositeOnWhite({ data: source, width: sourceWidth, height: sourceHeight }, scale) {
  const width = Math.ceil(sourceWidth / scale);
  const height = Math.ceil(sourceHeight / scale);
  const data = new Uint8ClampedArray(width * height * 3);
  for (let top = 0, index = 0; top < sourceHeight; top += scale) {
    const bottom = Math.min(top + scale, sourceHeight);
    for (let left = 0; left < sourceWidth; left += scale) {
      const right = Math.min(left + scale, sourceWidth);
      let [red, green, blue] = [0, 0, 0]; // distances from white, weighted by alpha
      for (let y = top; y < bottom; y++) {
        for (let offset = (y * sourceWidth + left) * 4; offset < (y * sourceWidth + right) * 4; offset += 4) {
          const alpha = source[offset + 3];
          red += (255 - source[offset]) * alpha;
          green += (255 - source[offset + 1]) * alpha;
          blue += (255 - source[offset + 2]) * alpha;
        }
      }
      const divisor = 255 * (bottom - top) * (right - left);
      data[index++] = 255 - red / divisor;
      data[index++] = 255 - green / divisor;
      data[index++] = 255 - blue / divisor;
    }
  }
  return { data, width, height, channels: 3 };
}

function convertToGray({ data: rgb, width, height }) {
  const data = new Uint8ClampedArray(width * height);
  for (let index = 0; index < data.length; index++) {
    data[index] = (rgb[3 * index] * 19595 + rgb[3 * index + 1] * 38470 + rgb[3 * index + 2] * 7471 + 0x8000) >> 16;
  }
  return { data, width, height, channels: 1 };
}

/** Returns [left, top, right, bottom] of the region of `image` that `framing` turns into `width` × `height` pixels. */
function getCropBox(image, width, height, { crop_from: cropFrom, crop_rounding: rounding }) {
  if (!cropFrom) return [0, 0, image.width, image.height];
  const shorterSide = Math.min(image.width, image.height);
  const [fullHeight, fullWidth] = Array.isArray(cropFrom)
    ? cropFrom
    : [image.height, image.width].map((side) => Math.floor((cropFrom * side) / shorterSide));
  const getOffset = (margin) => (margin >> 1) + (rounding === "even" && margin % 4 === 3 ? 1 : 0);
  const [left, top] = [getOffset(fullWidth - width), getOffset(fullHeight - height)];
  const [xScale, yScale] = [image.width / fullWidth, image.height / fullHeight];
  return [left * xScale, top * yScale, (left + width) * xScale, (top + height) * yScale].map(Math.fround);
}

function resizeImage(image, width, height, interpolation, [left, top, right, bottom]) {
  const horizontalKernels = computeKernels(image.width, width, left, right, interpolation);
  const verticalKernels = computeKernels(image.height, height, top, bottom, interpolation);
  // Each pass rounds to 8 bits, so their order matters. This is Pillow's rule.
  if (image.height - height > Math.max(2 * (image.width - width), 0)) {
    return resampleAxis(resampleAxis(image, verticalKernels, "height"), horizontalKernels, "width");
  }
  return resampleAxis(resampleAxis(image, horizontalKernels, "width"), verticalKernels, "height");
}

/** Returns, for each output pixel, the index of its first source pixel and its fixed-point weights. */
function computeKernels(sourceLength, outputLength, start, end, interpolation) {
  const scale = Math.fround(end - start) / outputLength;
  if (interpolation === "nearest") {
    let center = start + scale / 2; // accumulated as in Pillow, whose rounding errors decide the ties
    return Array.from({ length: outputLength }, () => {
      const first = Math.floor(center);
      center += scale;
      return { first, weights: Int32Array.of(2 ** PRECISION_BITS) };
    });
  }
  const { support, getWeight } = FILTERS[interpolation];
  const stretch = Math.max(scale, 1); // a wider filter antialiases
  return Array.from({ length: outputLength }, (_, index) => {
    const center = start + (index + 0.5) * scale;
    const first = Math.max(Math.trunc(center - support * stretch + 0.5), 0);
    const length = Math.min(Math.trunc(center + support * stretch + 0.5), sourceLength) - first;
    const weights = Array.from({ length }, (_, offset) => getWeight((first + offset - center + 0.5) * (1 / stretch)));
    const total = weights.reduce((sum, weight) => sum + weight, 0);
    return { first, weights: Int32Array.from(weights, (weight) => Math.round((weight / total) * 2 ** PRECISION_BITS)) };
  });
}

/** Resamples `image` along `axis`, which is "width" or "height". */
function resampleAxis(image, kernels, axis) {
  const source = image.data;
  const stride = axis === "width" ? image.channels : image.channels * image.width;
  const data = new Uint8ClampedArray((source.length / image[axis]) * kernels.length);
  for (let lineStart = 0, index = 0; lineStart < source.length; lineStart += image[axis] * stride) {
    for (const { first, weights } of kernels) {
      for (let start = lineStart + first * stride, end = start + stride; start < end; start++) {
        let sum = 1 << (PRECISION_BITS - 1);
        for (let offset = 0; offset < weights.length; offset++) sum += source[start + offset * stride] * weights[offset];
        data[index++] = sum >> PRECISION_BITS;
      }
    }
  }
  return { ...image, data, [axis]: kernels.length };
}
