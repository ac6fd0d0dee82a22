// The class buttons, their number keys and the search box. The buttons' order never depends on the images.
import { splitLabel } from "./drafts.js";

const MAX_VISIBLE_CLASSES = 200; // the search box finds the others
const NEGATIVE_TITLE = "none of these";

const listElement = document.getElementById("classes");
const negativeButton = document.getElementById("negative");
const searchElement = document.getElementById("search");

export class ClassPanel {
  #labels = []; // the negative label, and then the classes: the index is the number key
  #typedDigits = "";
  #isMultilabel = false;

  // `onLabel(label)` and `onAddClass(name)` handle the buttons, and `onChange` is called after a search.
  constructor({ onLabel, onAddClass, onChange }) {
    Object.assign(this, { onLabel, onAddClass });
    searchElement.oninput = () => {
      this.#createButtons();
      onChange();
    };
  }

  get query() {
    return searchElement.value.trim();
  }

  setClasses({ classes, negativeLabel, isMultilabel }) {
    this.#isMultilabel = isMultilabel;
    this.#labels = [negativeLabel, ...classes];
    const medianLength = classes.map((name) => name.length).sort((a, b) => a - b)[classes.length >> 1];
    listElement.style.setProperty("--class-width", `${Math.max(medianLength + 2, 10)}ch`);
    listElement.style.setProperty("--class-rows", Math.min(Math.max(Math.ceil(classes.length / 3), 2), 3.5)); // on a phone
    negativeButton.value = negativeLabel;
    negativeButton.firstChild.textContent = this.#formatKey(0);
    negativeButton.onclick = () => this.onLabel(negativeLabel);
    this.#createButtons();
  }

  getTitle(label) {
    if (label === this.#labels[0]) return NEGATIVE_TITLE;
    return this.#isMultilabel ? splitLabel(label).join(" + ") : label;
  }

  focusSearch() {
    searchElement.focus();
  }

  clearSearch() {
    searchElement.value = "";
    searchElement.blur();
    this.#typedDigits = "";
    this.#createButtons();
  }

  // The label that the query names, or else the first that it begins, or else the first with a word that it begins.
  // A match inside a word, as of "ash" in "trash", is listed, but is never what Enter saves.
  findBestMatch() {
    const query = this.query.toLowerCase();
    const tests = [
      (title) => title === query,
      (title) => title.startsWith(query),
      (title) => title.split(/[\s_-]+/).some((word) => word.startsWith(query)),
    ];
    if (this.#labels.includes(this.query)) return this.query;
    return tests.map((test) => this.#labels.find((label) => test(this.getTitle(label).toLowerCase()))).find(Boolean);
  }

  // All numbers have as many digits as the last, so none is the beginning of another.
  typeDigit(digit) {
    this.#typedDigits += digit;
    if (this.#typedDigits.length < this.#formatKey(0).length) return;
    const label = this.#labels[Number(this.#typedDigits)];
    this.#typedDigits = "";
    if (label) this.onLabel(label);
  }

  // `getPressedState(label)` makes the buttons toggles, and returns a value of aria-pressed.
  render(markedLabel, isDisabled, getPressedState) {
    for (const button of document.querySelectorAll("#controls button[value]")) {
      button.ariaCurrent = button.value === markedLabel;
      button.ariaPressed = getPressedState?.(button.value) ?? null;
      button.disabled = isDisabled;
    }
  }

  #formatKey(index) {
    return String(index).padStart(String(this.#labels.length - 1).length, "0");
  }

  #createButtons() {
    const query = this.query.toLowerCase();
    const getSearchText = (label) => this.getTitle(label).toLowerCase();
    const buttons = [...this.#labels.entries()]
      .filter(([index, label]) => index > 0 && getSearchText(label).includes(query))
      .slice(0, MAX_VISIBLE_CLASSES)
      .map(([index, label]) => this.#createClassButton(index, label));
    if (query && !this.#labels.map(getSearchText).includes(query)) {
      const button = Object.assign(document.createElement("button"), { id: "add-class" });
      button.textContent = `Add the class “${this.query}”`;
      button.style.gridColumn = "1 / -1";
      button.onclick = () => this.onAddClass(this.query);
      buttons.push(button);
    }
    listElement.replaceChildren(...buttons);
  }

  #createClassButton(index, label) {
    const key = document.createElement("kbd");
    key.textContent = this.#formatKey(index);
    const button = Object.assign(document.createElement("button"), { value: label });
    button.append(key, this.getTitle(label));
    button.onclick = () => this.onLabel(label);
    return button;
  }
}
