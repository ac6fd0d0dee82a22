const TOP_COUNT = 3;
const REASON_MESSAGES = {
  unfamiliar: "Unfamiliar: this is unlike the training images.",
  low_confidence: "Unsure: the confidence is below the model's threshold.",
};

const cloneTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

function createRankRow({ label, confidence, isPredicted }) {
  const row = cloneTemplate("rank");
  row.classList.toggle("predicted", isPredicted);
  const [name, bar, percentage] = row.children;
  name.textContent = label;
  bar.value = confidence;
  percentage.textContent = `${(100 * confidence).toFixed(1)}%`;
  return row;
}

/** The predicted classes, and then the most probable others. */
function listRanks(prediction) {
  const readColumns = (prefix) => Object.entries(prediction).filter(([key]) => key.startsWith(prefix));
  if (!prediction.labels) {
    return readColumns("label").map(([key, label]) => {
      return { label, confidence: prediction[key.replace("label", "confidence")], isPredicted: key === "label" };
    });
  }
  return readColumns("probability_")
    .map(([key, confidence]) => ({ label: key.replace("probability_", ""), confidence }))
    .map((rank) => ({ ...rank, isPredicted: prediction.labels.includes(rank.label) }))
    .sort((first, second) => second.isPredicted - first.isPredicted || second.confidence - first.confidence)
    .slice(0, prediction.labels.length + TOP_COUNT);
}

async function fetchPrediction(file) {
  // The file is sent as it is, so that the server decodes it exactly as training did.
  const response = await fetch(`predict?top=${TOP_COUNT}`, { method: "POST", body: file });
  const content = await response.json();
  if (!response.ok) throw new Error(content.detail);
  return content;
}

async function classifyFile(file) {
  const result = cloneTemplate("result");
  const preview = result.querySelector("img");
  const message = result.querySelector(".message");
  result.querySelector("h2").textContent = file.name;
  preview.onload = preview.onerror = ({ type }) => {
    URL.revokeObjectURL(preview.src);
    if (type === "error") preview.style.visibility = "hidden"; // the server reads more formats than a browser
  };
  preview.src = URL.createObjectURL(file);
  document.querySelector("main").prepend(result);
  try {
    const prediction = await fetchPrediction(file);
    if (prediction.labels) result.querySelector(".labels").textContent = prediction.labels.join(", ") || "No class";
    result.querySelector(".ranks").append(...listRanks(prediction).map(createRankRow));
    message.textContent = REASON_MESSAGES[prediction.reason] ?? "";
  } catch (error) {
    message.textContent = `Error: ${error.message}`;
  }
}

const classifyFiles = (files) => [...files].reverse().forEach(classifyFile);

document.querySelector("input").addEventListener("change", ({ target }) => {
  classifyFiles(target.files);
  target.value = "";
});
document.addEventListener("paste", (event) => classifyFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") classifyFiles(event.dataTransfer.files);
  });
}

const health = await (await fetch("health")).json();
document.getElementById("model").textContent = `${health.model} · ${health.classes.length} classes`;
