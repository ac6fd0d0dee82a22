// The labelling page. Answers live in the server's label file, so a reload loses none. Names are inserted as text.
import { ClassPanel } from "./classes.js";
import { LabelDrafts } from "./drafts.js";
import { ImageGrid } from "./grid.js";

const MAX_UNDO_COUNT = 100;
const MAX_SAVED_THUMBNAILS = 3;
const MULTILABEL_TILE_SCALE = 0.5; // the minimum size of a tile over the prepared size, so that small objects are visible

const getElement = (id) => document.getElementById(id);

let state; // of GET /state
let images; // by id
let grid, classPanel;
let drafts; // stays empty in a single-label data set, where a class button saves at once
let batches = []; // each { guess, ids } that was displayed; the one that ends the queue has no ids
let batchIndex = -1;
let saves = []; // the undo stack: { labels (by image id), batch, selectedIds, previous }
let includesOptional = false; // whether to go on past the probable label errors
let isBusy = false; // the page stays on its images until the server confirms their labels

async function fetchJson(path, body) {
  const options = body && { method: "POST", body: JSON.stringify(body), keepalive: true };
  const response = await fetch(path, options).catch(() => {
    throw new Error("the server has stopped. Run stillhouse label again.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function loadState() {
  state = await fetchJson("/state");
  images = new Map(state.images.map((image) => [image.id, image]));
  classPanel.setClasses(state);
}

function showError(message) {
  getElement("error").textContent = message;
  getElement("error").hidden = !message;
}

function showLoadError(error) {
  showError(`Cannot load the next photos: ${error.message}`);
}

// Run one request at a time. After a failure, show the answers that the server has.
async function runAction(errorPrefix, action) {
  if (isBusy) return;
  isBusy = true;
  showError("");
  render();
  try {
    await action();
  } catch (error) {
    showError(`${errorPrefix}: ${error.message}`);
    await loadState().catch(() => {});
  }
  isBusy = false;
  grid.lockInput();
}

const isAnswered = (id) => images.get(id).answer !== null;
const isLocked = () => isBusy || grid.isLocked();
const getBatch = () => batches[batchIndex];
const getDefaultLabel = (id) => images.get(id).answer ?? getBatch().guess; // which needs no draft
const getPendingLabel = (id) => drafts.get(id) ?? (getDefaultLabel(id) || getBatch().guess);

// What a class button labels: the zoomed image, or else the selected ones, or else all that have no answer.
function getTargetIds() {
  const ids = grid.getVisibleIds();
  if (grid.zoomedId) return ids;
  return ids.filter((id) => (grid.selectedIds.size ? grid.selectedIds.has(id) : !isAnswered(id)));
}

// What the main button and Enter do: its `text`, the `label` whose button is marked if any, and the function `run`.
function getMainAction() {
  if (classPanel.query) return getSearchAction();
  const visibleIds = grid.getVisibleIds();
  const isRejecting = !grid.zoomedId && !grid.isSelectionEdited;
  const rejectedIds = visibleIds.filter((id) => isRejecting && grid.selectedIds.has(id) && !isAnswered(id));
  const ids = visibleIds.filter((id) => (drafts.has(id) || !isAnswered(id)) && !rejectedIds.includes(id));
  const labels = Object.fromEntries(ids.map((id) => [id, getPendingLabel(id)]));
  return {
    text: describeConfirmation(labels),
    label: state.isMultilabel ? null : getBatch().guess,
    run: () => confirmLabels(labels, rejectedIds),
  };
}

function getSearchAction() {
  const label = classPanel.findBestMatch();
  if (!label) return { text: `Add the class “${classPanel.query}”`, run: () => addClass(classPanel.query) };
  const [title, targetCount] = [classPanel.getTitle(label), getTargetIds().length];
  const text = state.isMultilabel ? `Toggle ${title} for ${targetCount}` : `Label ${targetCount} as ${title}`;
  return { text, label, run: () => chooseClass(label) };
}

function describeConfirmation(labels) {
  const ids = Object.keys(labels);
  if (!ids.length) return "Next";
  const titles = new Set(Object.values(labels).map((label) => classPanel.getTitle(label)));
  if (titles.size === 1) return `Confirm ${formatLabelCounts(labels)}`;
  return `Confirm ${ids.length}, with ${ids.filter((id) => drafts.has(id)).length} edited`;
}

// Such as "9 as cat + dog, 2 as cat", the most frequent of `labels` first.
function formatLabelCounts(labels) {
  const groups = [...Map.groupBy(Object.values(labels), (label) => classPanel.getTitle(label))];
  groups.sort(([, first], [, second]) => second.length - first.length);
  return groups.map(([title, group]) => `${group.length} as ${title}`).join(", ");
}

function describeImage(id) {
  const { path, answer } = images.get(id);
  if (drafts.has(id)) return { path, caption: `→ ${classPanel.getTitle(drafts.get(id))}`, hasDraft: true };
  if (answer !== null) return { path, caption: answer ? `✓ ${classPanel.getTitle(answer)}` : "skipped", isAnswered: true };
  return { path, caption: describeSuspicion(images.get(id)) };
}

function describeSuspicion({ label, guess }) {
  if (!label || label === guess) return "";
  if (label !== getBatch().guess) return `now ${classPanel.getTitle(label)}`;
  if (!state.isMultilabel) return `looks like ${guess}`;
  const [names, guessedNames] = [drafts.listClasses(label), drafts.listClasses(guess)];
  const missing = guessedNames.filter((name) => !names.includes(name)).map((name) => `also ${name}?`);
  const surplus = names.filter((name) => !guessedNames.includes(name)).map((name) => `no ${name}?`);
  return [...missing, ...surplus].join(" ");
}

function render() {
  const { guess, ids } = getBatch();
  const queue = state.images.filter((image) => includesOptional || !image.isOptional);
  const answeredCount = queue.filter((image) => image.answer !== null).length;
  const title = classPanel.getTitle(guess);
  const question = grid.zoomedId ? `${title}?` : `All ${title}?`;
  getElement("question").textContent = getElement("question").title = ids.length ? question : "Done";
  const noun = state.images[0]?.label ? "suspects" : "photos";
  getElement("progress").textContent = `${answeredCount} of ${queue.length} ${noun} done`;
  getElement("done").hidden = ids.length > 0;
  getElement("extend").hidden = queue.length === state.images.length;

  const mainAction = getMainAction();
  const cannotLabel = isLocked() || !getTargetIds().length;
  grid.render(describeImage);
  if (state.isMultilabel) {
    const labels = getTargetIds().map(getPendingLabel);
    classPanel.render(mainAction.label, !canToggle(), (name) => drafts.getPressedState(labels, name));
  } else classPanel.render(mainAction.label, cannotLabel);
  getElement("confirm").textContent = mainAction.text;
  getElement("confirm").disabled = isLocked() || !ids.length;
  getElement("skip").disabled = cannotLabel;
  getElement("undo").disabled = isLocked() || !saves.length;
  getElement("back").disabled = isBusy || batchIndex === 0;
  getElement("forward").disabled = isBusy || batchIndex === batches.length - 1;
  getElement("toggle-zoom").disabled = !ids.length;
  getElement("toggle-zoom").textContent = grid.zoomedId ? "Grid" : "Zoom";
}

function showLastSave(undoNote = "") {
  sessionStorage.saves = JSON.stringify(saves.slice(-MAX_UNDO_COUNT));
  const { labels = {}, previous = [] } = saves.at(-1) ?? {};
  const summary = Object.values(labels).some(Boolean) ? `Saved ${formatLabelCounts(labels)}` : `Skipped ${previous.length}`;
  const hint = state.isMultilabel
    ? "Select wrong photos, toggle their classes, and confirm."
    : `Select the wrong ones, and confirm. Answers go to ${state.file}.`;
  getElement("saved").textContent = undoNote + (saves.length ? summary : "") || hint;
  const thumbnails = previous.slice(0, MAX_SAVED_THUMBNAILS).map(({ id }) => Object.assign(new Image(), { src: `/image/${id}`, alt: "" }));
  getElement("saved-images").replaceChildren(...thumbnails);
}

function showBatch(index, selectedIds) {
  batchIndex = index;
  grid.showImages(getBatch().ids, selectedIds);
}

function appendBatch(batch, selectedIds) {
  batches = [...batches.filter(({ ids }) => ids.length), batch];
  showBatch(batches.length - 1, selectedIds);
}

// `rejectedIds` do not have the current batch's label.
async function fetchBatch(rejectedIds = []) {
  const batch = await fetchJson("/batch", { size: grid.getCapacity(), includesOptional, rejectedIds, guess: getBatch()?.guess });
  if (!batch.ids.every((id) => images.get(id)?.answer === null)) await loadState(); // the file or the server changed
  appendBatch(batch);
}

// Move to the next image or batch, unless the grid has more images to answer.
async function advance(isConfirmed, rejectedIds = []) {
  const laterIds = grid.ids.slice(grid.ids.indexOf(grid.zoomedId) + 1);
  const nextId = laterIds.find((id) => !isAnswered(id));
  if (grid.zoomedId && nextId) grid.setZoom(nextId);
  else if (grid.zoomedId || isConfirmed || !nextId) await fetchBatch(rejectedIds);
}

// Returns the answers that undo these.
async function postAnswers(answers, isUndo) {
  const body = answers.map((answer) => ({ ...answer, revision: images.get(answer.id).revision }));
  const results = await fetchJson("/answers", { answers: body, isUndo });
  for (const { answer, revision, previous } of results) Object.assign(images.get(previous.id), { answer, revision });
  return results.map(({ previous }) => previous);
}

// `labels` are by image id. An empty one skips its image.
async function saveLabels(labels) {
  const save = { labels, batch: getBatch(), selectedIds: grid.isSelectionEdited ? [] : [...grid.selectedIds] };
  save.previous = await postAnswers(Object.entries(labels).map(([id, label]) => ({ id, label })), false);
  saves.push(save);
  drafts.discard(Object.keys(labels));
  grid.clearSelection();
  classPanel.clearSearch();
  getElement("notice").hidden = true;
  showLastSave();
}

function labelTargets(label) {
  const ids = getTargetIds();
  if (isLocked() || !ids.length) return;
  runAction("Not saved", async () => {
    await saveLabels(Object.fromEntries(ids.map((id) => [id, label])));
    await advance(false).catch(showLoadError);
  });
}

// A toggle saves nothing, so it need not wait for the input lock, where it would be dropped before a quick Enter.
const canToggle = () => !isBusy && !grid.isLoading() && getTargetIds().length > 0;

function toggleClass(name) {
  if (!canToggle()) return;
  const ids = getTargetIds();
  const labels = drafts.toggleClass(ids.map(getPendingLabel), name);
  ids.forEach((id, index) => drafts.set(id, labels[index], getDefaultLabel(id)));
  grid.isSelectionEdited ||= !grid.zoomedId && grid.selectedIds.size > 0;
  if (classPanel.query) classPanel.clearSearch();
  render();
}

const chooseClass = (label) => (state.isMultilabel ? toggleClass(label) : labelTargets(label));

function confirmLabels(labels, rejectedIds) {
  if (isLocked() || !grid.ids.length) return;
  runAction("Not saved", async () => {
    if (Object.keys(labels).length) await saveLabels(labels);
    drafts.discard(rejectedIds);
    await advance(true, rejectedIds).catch(showLoadError);
  });
}

// An answer that was changed elsewhere since `save` is not this page's to undo.
function listUndoableEntries(save) {
  return save.previous.filter(({ id }) => images.get(id)?.answer === save.labels[id]);
}

// So that one wrong class in a grid can be corrected without repeating the other toggles.
function restoreDrafts(labels, entries) {
  for (const { id } of entries) if (labels[id]) drafts.set(id, labels[id], getDefaultLabel(id));
}

function undoLastSave() {
  if (isLocked() || !saves.length) return;
  runAction("Not undone", async () => {
    const save = saves.at(-1);
    const entries = await postAnswers(listUndoableEntries(save), true);
    saves.pop();
    appendBatch(save.batch, save.selectedIds);
    if (state.isMultilabel) restoreDrafts(save.labels, entries);
    if (grid.zoomedId) grid.setZoom(save.previous[0].id);
    showLastSave(`Undid ${entries.length}. ${saves.length ? "Before that: " : ""}`);
  });
}

// The search keeps the name, so that the main button then offers to apply it.
function addClass(name) {
  runAction("Not added", async () => {
    await fetchJson("/classes", { name });
    await loadState();
    getElement("notice").textContent = `Photos that were labelled earlier count as lacking “${name}”. Correct any that have it.`;
    getElement("notice").hidden = !state.isMultilabel;
  });
}

function cancelInput() {
  if (grid.zoomedId && !classPanel.query) grid.setZoom(null);
  else if (!classPanel.query) grid.clearSelection();
  classPanel.clearSearch();
  render();
}

function getKeyAction(event) {
  const isSearching = event.target.id === "search";
  if (event.key === "Escape") return cancelInput;
  if (event.key === "Enter") return event.target.matches("header button, #controls button") ? null : getMainAction().run;
  if (isSearching) return null;
  if (event.ctrlKey || event.metaKey) return event.key === "z" ? undoLastSave : null;
  if (/^\d$/.test(event.key)) return () => classPanel.typeDigit(event.key);
  return {
    ArrowLeft: () => grid.moveCursor(-1, 0),
    ArrowRight: () => grid.moveCursor(1, 0),
    ArrowUp: () => grid.moveCursor(0, -1),
    ArrowDown: () => grid.moveCursor(0, 1),
    PageUp: () => getElement("back").click(),
    PageDown: () => getElement("forward").click(),
    Delete: () => labelTargets(""),
    "+": () => grid.toggleZoom(),
    "/": () => classPanel.focusSearch(),
  }[event.key];
}

function handleKeyDown(event) {
  if (event.altKey || event.isComposing) return;
  const action = getKeyAction(event);
  // Auto-repeat of a held key must not label one grid after another.
  const isIgnored = event.repeat && !event.key.startsWith("Arrow");
  if (action || (isIgnored && event.key === "Enter")) {
    event.preventDefault();
    if (!isIgnored) action();
  } else if (/^\S$/u.test(event.key) && !event.ctrlKey && !event.metaKey) {
    classPanel.focusSearch();
  }
}

try {
  classPanel = new ClassPanel({ onLabel: chooseClass, onAddClass: addClass, onChange: render });
  await loadState();
  const { height, width } = state.imageSize;
  const minTileSide = state.isMultilabel ? MULTILABEL_TILE_SCALE * Math.sqrt(height * width) : 0;
  grid = new ImageGrid({ aspectRatio: height / width, minTileSide, onChange: render });
  drafts = new LabelDrafts(state.negativeLabel);
  document.body.classList.toggle("multilabel", state.isMultilabel);
  getElement("number-action").textContent = state.isMultilabel ? "toggles a class for" : "labels";
  saves = JSON.parse(sessionStorage.saves ?? "[]").filter((save) => save.labels && save.batch.ids.every((id) => images.has(id)));
  showLastSave();
  await fetchBatch();

  getElement("confirm").onclick = () => getMainAction().run();
  getElement("skip").onclick = () => labelTargets("");
  getElement("undo").onclick = undoLastSave;
  getElement("back").onclick = () => showBatch(batchIndex - 1);
  getElement("forward").onclick = () => showBatch(batchIndex + 1);
  getElement("toggle-zoom").onclick = () => grid.toggleZoom();
  getElement("extend").onclick = () => {
    includesOptional = true;
    runAction("Not loaded", fetchBatch);
  };
  getElement("error").onclick = () => showError("");
  // A button that took the focus from a click would take the next Enter too.
  document.onmousedown = (event) => (event.target.closest("header button, #controls button") ? event.preventDefault() : undefined);
  document.onkeydown = handleKeyDown;
  window.onbeforeunload = (event) => (isBusy || drafts.size ? event.preventDefault() : undefined);
} catch (error) {
  showError(error.message);
}
