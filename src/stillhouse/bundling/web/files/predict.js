// Usage: node predict.js IMAGE...
// Prints one line of JSON for each image.

import { loadClassifier } from "./classifier.js";

const classifier = await loadClassifier();
for (const path of process.argv.slice(2)) {
  try {
    const { label, labels, confidence, reason, ranking } = await classifier.predict(path);
    const row = { path, label, confidence, reason };
    if (classifier.metadata.task === "multilabel") {
      row.labels = labels;
      for (const score of ranking) row[`probability_${score.label}`] = score.confidence;
    }
    console.log(JSON.stringify(row));
  } catch (error) {
    console.error(`${path}: ${error.message}`);
    process.exitCode = 1;
  }
}
