// An image classifier for browsers and Node.js. classifier.d.ts documents it.

import { InferenceSession, Tensor } from "onnxruntime-web";
import { decodeImage, readBytes } from "#platform";
import { preprocessPixels } from "./preprocessing.js";

export async function loadClassifier({
  model = new URL("model.onnx", import.meta.url),
  metadata: metadataLocation = new URL("model.json", import.meta.url),
  sessionOptions = {},
} = {}) {
  const [modelBytes, metadataBytes] = await Promise.all([readBytes(model), readBytes(metadataLocation)]);
  const metadata = JSON.parse(new TextDecoder().decode(metadataBytes));
  const session = await InferenceSession.create(modelBytes, sessionOptions);
  let lastRun = Promise.resolve(); // a session runs one input at a time

  async function preprocess(image) {
    if (image?.data && image.width) {
      if (image.data.length !== image.width * image.height * 4) {
        throw new TypeError(`image.data must have width × height × 4 values, got ${image.data.length}.`);
      }
      return preprocessPixels(image, metadata);
    }
    const source = await readIfFile(image);
    const isJpeg = source[0] === 0xff && source[1] === 0xd8;
    return preprocessPixels(await decodeImage(source, metadata), metadata, { isJpeg });
  }

  async function predict(image) {
    const images = new Tensor("float32", await preprocess(image), [1, ...metadata.input_shape]);
    const run = () => session.run({ images });
    lastRun = lastRun.then(run, run);
    const { logits, unfamiliarity } = await lastRun;
    return createPrediction(Array.from(logits.data), unfamiliarity?.data[0] ?? null, metadata);
  }

  return { metadata, predict, preprocess, release: () => session.release() };
}

/** Returns the bytes of `image` if it is a file in any form, and else `image` itself. */
async function readIfFile(image) {
  if (typeof image === "string" || image instanceof URL) return readBytes(image);
  if (image instanceof Blob) return new Uint8Array(await image.arrayBuffer());
  return image instanceof ArrayBuffer ? new Uint8Array(image) : image;
}

function decodeSoftmax(logits, { classes }) {
  const maxLogit = logits.reduce((max, logit) => Math.max(max, logit));
  const weights = logits.map((logit) => Math.exp(logit - maxLogit));
  const total = weights.reduce((sum, weight) => sum + weight);
  const probabilities = weights.map((weight) => weight / total);
  return { labels: [classes[logits.indexOf(maxLogit)]], confidence: 1 / total, probabilities };
}

function decodeSigmoids(logits, { classes, thresholds }) {
  const probabilities = logits.map((logit) => 1 / (1 + Math.exp(-logit)));
  const isPresent = probabilities.map((probability, index) => probability >= thresholds[index]);
  const confidence = probabilities.reduce((product, value, index) => product * (isPresent[index] ? value : 1 - value), 1);
  return { labels: classes.filter((_, index) => isPresent[index]), confidence, probabilities };
}

function createPrediction(logits, unfamiliarity, metadata) {
  const decodeLogits = metadata.task === "multilabel" ? decodeSigmoids : decodeSoftmax;
  const { labels, confidence, probabilities } = decodeLogits(logits, metadata);
  const ranking = metadata.classes
    .map((label, index) => ({ label, confidence: probabilities[index] }))
    .sort((first, second) => second.confidence - first.confidence);
  let reason = null;
  if (unfamiliarity > metadata.unfamiliar_above) reason = "unfamiliar";
  else if (confidence < metadata.unsure_below) reason = "low_confidence";
  return { label: labels.join(";"), labels, confidence, reason, unfamiliarity, ranking, logits };
}
