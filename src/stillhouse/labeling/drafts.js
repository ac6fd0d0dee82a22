// The labels of a multi-label data set that were edited and are not yet saved, by image id.
// A label is its classes joined by LABEL_SEPARATOR, in any order, or the negative label if there are none.
const LABEL_SEPARATOR = ";";

export function splitLabel(label) {
  return [...new Set(label.split(LABEL_SEPARATOR).map((name) => name.trim()))].filter(Boolean).sort();
}

export class LabelDrafts {
  #labels = new Map();

  constructor(negativeLabel) {
    this.negativeLabel = negativeLabel;
  }

  get size() {
    return this.#labels.size;
  }

  has(id) {
    return this.#labels.has(id);
  }

  get(id) {
    return this.#labels.get(id);
  }

  // A `label` that equals the image's `defaultLabel` is no edit.
  set(id, label, defaultLabel) {
    if (splitLabel(defaultLabel).join(LABEL_SEPARATOR) === splitLabel(label).join(LABEL_SEPARATOR)) this.#labels.delete(id);
    else this.#labels.set(id, label);
  }

  discard(ids) {
    for (const id of ids) this.#labels.delete(id);
  }

  listClasses(label) {
    return label === this.negativeLabel ? [] : splitLabel(label);
  }

  // Whether all, some or none of `labels` have `name`, which is a class or the negative label.
  getPressedState(labels, name) {
    const count = labels.filter((label) => splitLabel(label).includes(name)).length;
    if (!count) return "false";
    return count === labels.length ? "true" : "mixed";
  }

  // Remove the class `name` if all of `labels` have it, and otherwise add it. The negative label removes every class.
  toggleClass(labels, name) {
    if (name === this.negativeLabel) return labels.map(() => name);
    const addedNames = this.getPressedState(labels, name) === "true" ? [] : [name];
    return labels.map((label) => {
      const names = [...this.listClasses(label).filter((other) => other !== name), ...addedNames];
      return names.sort().join(LABEL_SEPARATOR) || this.negativeLabel;
    });
  }
}
