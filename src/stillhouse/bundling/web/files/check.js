// Usage: npm test
// Fails unless the classifier gives the logits in sample.json, which are the ONNX file's, for sample.png.

import { loadClassifier } from "./classifier.js";
import sample from "./sample.json" with { type: "json" };

const classifier = await loadClassifier();
const { label, logits, unfamiliarity } = await classifier.predict(new URL(sample.image, import.meta.url));
const difference = Math.max(...sample.logits.map((expected, index) => Math.abs(logits[index] - expected)));
console.log(`${sample.image} is ${label || "in no class"}; its logits are within ${difference.toPrecision(2)} of the ONNX file's.`);
if (!(difference <= sample.logit_tolerance)) {
  console.error(`The logits for ${sample.image} differ by ${difference}, above logit_tolerance=${sample.logit_tolerance}.`);
  process.exitCode = 1;
}
// An unfamiliar image's logits are flattened, so its score is the more sensitive check of the preprocessing.
if (sample.unfamiliarity !== null && !(Math.abs(unfamiliarity / sample.unfamiliarity - 1) <= 0.02)) {
  console.error(`The unfamiliarity of ${sample.image} is ${unfamiliarity}, and the ONNX file's is ${sample.unfamiliarity}.`);
  process.exitCode = 1;
}
