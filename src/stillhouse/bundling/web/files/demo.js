// The script of index.html.

import { loadClassifier } from "./classifier.js";

const RANKING_LENGTH = 5;
const REASON_NOTES = {
  unfamiliar: "Unsure: this image is unlike the training images.",
  low_confidence: "Unsure: the confidence is low.",
};

const elements = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
const { answer, camera, choose, file, note, photo, ranking, video } = elements;
let currentSource; // the photo or the camera stream on display; results for an earlier one are discarded

function showMessage(title, text) {
  answer.textContent = title;
  note.textContent = text;
  ranking.replaceChildren();
}

function showPrediction(prediction) {
  showMessage(prediction.labels.join(", ") || "No class", REASON_NOTES[prediction.reason] ?? "");
  for (const [index, { label, confidence }] of prediction.ranking.entries()) {
    const isPredicted = prediction.labels.includes(label);
    if (index >= RANKING_LENGTH && !isPredicted) continue;
    const row = ranking.insertRow();
    row.classList.toggle("predicted", isPredicted);
    row.insertCell().textContent = label;
    row.insertCell().append(Object.assign(document.createElement("progress"), { value: confidence }));
    row.insertCell().textContent = `${(100 * confidence).toFixed(1)}%`;
  }
}

/** Displays `source`, a photo or a camera stream, and stops the previous stream. */
function showSource(source) {
  const stream = source instanceof MediaStream ? source : null;
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = stream;
  video.hidden = !stream;
  photo.hidden = Boolean(stream);
  camera.textContent = stream ? "Stop the camera" : "Start the camera";
  currentSource = source;
  if (stream) return;
  URL.revokeObjectURL(photo.src);
  photo.src = source instanceof Blob ? URL.createObjectURL(source) : source;
}

async function classifyPhoto(source) {
  showSource(source);
  try {
    const prediction = await classifier.predict(source);
    if (currentSource === source) showPrediction(prediction);
  } catch (error) {
    if (currentSource === source) showMessage("This file cannot be read", error.message);
  }
}

async function classifyCamera() {
  if (!isSecureContext) return showMessage("The camera is not available", "Browsers allow it only on HTTPS or localhost.");
  let stream;
  try {
    stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    showSource(stream);
    await video.play();
    while (currentSource === stream) {
      const prediction = await classifier.predict(video);
      if (currentSource === stream) showPrediction(prediction);
      await new Promise((resolve) => video.requestVideoFrameCallback(resolve));
    }
  } catch (error) {
    if (!stream || currentSource === stream) showMessage("The camera is not available", error.message);
  }
}

showMessage("Loading the model…", "");
const classifier = await loadClassifier().catch((error) => {
  showMessage("The model could not be loaded", error.message);
  throw error;
});
choose.onclick = () => file.click();
file.onchange = () => {
  if (file.files.length) classifyPhoto(file.files[0]);
  file.value = ""; // so that choosing the same file again fires the event
};
camera.onclick = () => (video.srcObject ? classifyPhoto("sample.png") : classifyCamera());
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  if (event.dataTransfer.files.length) classifyPhoto(event.dataTransfer.files[0]);
};
await classifyPhoto("sample.png");
choose.disabled = camera.disabled = false;
