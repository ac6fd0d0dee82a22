import type { InferenceSession } from "onnxruntime-web";

/** The content of model.json. Shapes are [channels, height, width]. */
export interface Metadata {
  task: "multiclass" | "multilabel";
  classes: string[];
  /** For a multi-label model, the probability from which each of `classes` is predicted. */
  thresholds?: number[];
  input_shape: [number, number, number];
  /** Images are brought to this shape by `framing`, and then to `input_shape` by bilinear resizing. */
  decode_shape: [number, number, number];
  framing: { crop_from: number | [number, number] | null; interpolation: string; crop_rounding: "even" | "down" };
  /** A JPEG is first reduced by 2, 4 or 8, as far as both sides keep this many pixels. */
  jpeg_draft_side: number;
  /** The number of significant bits in 16-bit files. */
  bit_depth: number;
  max_pixels: number;
  unsure_below: number | null;
  unfamiliar_above: number | null;
}

/** Upright sRGB pixels, with four bytes for each, as in an ImageData. */
export interface RgbaPixels {
  data: Uint8Array | Uint8ClampedArray;
  width: number;
  height: number;
}

/**
 * An image file or its pixels. A string is a URL in a browser, and a path in Node.js.
 * Browsers also take an image, video or canvas element, and an ImageBitmap.
 */
export type ImageInput = string | URL | Blob | Uint8Array | ArrayBuffer | RgbaPixels | ImageBitmapSource;

export interface ClassScore {
  label: string;
  /** The probability of `label`, from 0 to 1. */
  confidence: number;
}

export interface Prediction {
  /** The most probable class or, for a multi-label model, the classes that reach their thresholds, which may be none. */
  labels: string[];
  /** `labels`, joined by ";". */
  label: string;
  /** The probability that `labels` is exactly right, from 0 to 1. */
  confidence: number;
  /** Why `stillhouse predict --unsure` would withhold `label`, or null if it would not. */
  reason: "low_confidence" | "unfamiliar" | null;
  /** The distance from the training images, to compare with `unfamiliar_above`. Null if the model computes none. */
  unfamiliarity: number | null;
  /** Every class, the most probable first. */
  ranking: ClassScore[];
  /** In the order of `metadata.classes`. */
  logits: number[];
}

export interface Classifier {
  readonly metadata: Metadata;
  /** Rejects if `image` cannot be read. Calls may overlap. */
  predict(image: ImageInput): Promise<Prediction>;
  /** The input that the model gets for `image`: values in [0, 1], of `metadata.input_shape`. */
  preprocess(image: ImageInput): Promise<Float32Array>;
  /** Frees the model's memory. */
  release(): Promise<void>;
}

export interface LoadOptions {
  /** The location of model.onnx. The default is beside this module. */
  model?: string | URL;
  /** The location of model.json. The default is beside this module. */
  metadata?: string | URL;
  sessionOptions?: InferenceSession.SessionOptions;
}

export function loadClassifier(options?: LoadOptions): Promise<Classifier>;
