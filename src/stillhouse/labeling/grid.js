// The images on display: a grid of selectable tiles, or one of them zoomed. It never scrolls, so all are in view.
const DOUBLE_TAP_MS = 500;
const MAX_TILE_COUNT = 24;
const MIN_TILE_SIDE = innerWidth > 700 ? 170 : 125; // in pixels: the geometric mean of width and height
const FIRST_MAGNIFICATION = 3;

const gridElement = document.getElementById("grid");
const zoomElement = document.getElementById("zoom");
const zoomImage = zoomElement.querySelector("img");

export class ImageGrid {
  ids = [];
  selectedIds = new Set();
  isSelectionEdited = false; // a class was toggled for the selected images, so the next tap starts a new selection
  zoomedId = null;
  #magnification = 1;
  #tiles = new Map();
  #cursorId = null; // the tile that was last tapped or focused
  #lockTimer = null;
  #loadingImages = new WeakSet();

  // `aspectRatio` is an image's height over its width, and `minTileSide` raises MIN_TILE_SIDE.
  // `onChange` is called after any change of state.
  constructor({ aspectRatio, minTileSide, onChange }) {
    Object.assign(this, { aspectRatio, minTileSide, onChange });
    zoomImage.onclick = (event) => this.#stepMagnification(event);
    new ResizeObserver(() => this.#arrangeTiles()).observe(gridElement);
  }

  getCapacity() {
    const tileWidth = Math.max(MIN_TILE_SIDE, this.minTileSide) / Math.sqrt(this.aspectRatio);
    const columnCount = Math.floor(gridElement.clientWidth / tileWidth);
    const rowCount = Math.floor(gridElement.clientHeight / (tileWidth * this.aspectRatio));
    return Math.min(Math.max(columnCount, 1) * Math.max(rowCount, 1), MAX_TILE_COUNT);
  }

  showImages(ids, selectedIds = []) {
    this.ids = ids;
    this.selectedIds = new Set(selectedIds);
    this.isSelectionEdited = false;
    this.#cursorId = null;
    this.#tiles = new Map(ids.map((id) => [id, this.#createTile(id)]));
    gridElement.replaceChildren(...this.#tiles.values());
    this.#arrangeTiles();
    this.setZoom(this.zoomedId && ids[0]);
  }

  clearSelection() {
    this.selectedIds.clear();
    this.isSelectionEdited = false;
  }

  // `describeImage(id)` returns its `path`, its `caption`, `isAnswered` and `hasDraft`.
  render(describeImage) {
    gridElement.classList.toggle("edited", this.isSelectionEdited);
    for (const [id, tile] of this.#tiles) {
      const { path, caption, isAnswered = false, hasDraft = false } = describeImage(id);
      tile.title = path;
      tile.ariaPressed = this.selectedIds.has(id);
      tile.classList.toggle("answered", isAnswered);
      tile.classList.toggle("draft", hasDraft);
      tile.lastChild.textContent = caption;
      if (id === this.zoomedId) zoomElement.lastChild.textContent = caption ? `${caption} · ${path}` : path;
    }
  }

  // The second tap of a double tap, or an early key press, must not label images that nobody has seen.
  lockInput() {
    clearTimeout(this.#lockTimer);
    this.#lockTimer = setTimeout(() => {
      this.#lockTimer = null;
      this.onChange();
    }, DOUBLE_TAP_MS);
    this.onChange();
  }

  isLocked() {
    return this.#lockTimer !== null || this.isLoading();
  }

  isLoading() {
    return [...this.#getImageElements().values()].some((image) => this.#loadingImages.has(image));
  }

  // An image that failed to load is not among them.
  getVisibleIds() {
    return [...this.#getImageElements()].filter(([, image]) => image.naturalWidth).map(([id]) => id);
  }

  // A falsy `id` returns to the grid.
  setZoom(id) {
    this.zoomedId = id || null;
    zoomElement.hidden = !id;
    gridElement.style.visibility = id ? "hidden" : "";
    this.#setMagnification(1);
    zoomImage.removeAttribute("src"); // otherwise the previous image stays visible while this one loads
    if (id) this.#loadImage(zoomImage, `/zoom/${id}`);
    this.lockInput();
  }

  toggleZoom() {
    this.setZoom(!this.zoomedId && (this.#cursorId ?? this.ids[0]));
  }

  moveCursor(columnStep, rowStep) {
    const index = this.ids.indexOf(this.zoomedId ?? this.#cursorId);
    const rowLength = this.zoomedId ? 1 : Number(gridElement.style.getPropertyValue("--columns"));
    const id = this.ids[index < 0 ? 0 : index + columnStep + rowStep * rowLength];
    if (id && this.zoomedId) this.setZoom(id);
    else this.#tiles.get(id)?.focus();
  }

  #getImageElements() {
    if (this.zoomedId) return new Map([[this.zoomedId, zoomImage]]);
    return new Map([...this.#tiles].map(([id, tile]) => [id, tile.firstChild]));
  }

  #loadImage(image, url) {
    this.#loadingImages.add(image);
    image.src = url;
    image.onload = image.onerror = () => {
      this.#loadingImages.delete(image);
      this.lockInput();
    };
  }

  #createTile(id) {
    const image = Object.assign(new Image(), { alt: "This photo cannot be read.", draggable: false });
    this.#loadImage(image, `/image/${id}`);
    const tile = document.createElement("button");
    tile.append(image, Object.assign(document.createElement("span"), { className: "line" }));
    tile.onfocus = () => (this.#cursorId = id);
    tile.ondblclick = () => this.setZoom(id);
    tile.onclick = () => {
      this.#cursorId = id;
      const wasSelected = this.selectedIds.delete(id);
      if (this.isSelectionEdited) this.clearSelection();
      if (!wasSelected) this.selectedIds.add(id);
      this.onChange();
    };
    return tile;
  }

  // Choose the column count that makes the images largest.
  #arrangeTiles() {
    const widths = this.ids.map((_, index) => {
      const rowCount = Math.ceil(this.ids.length / (index + 1));
      return Math.min(gridElement.clientWidth / (index + 1), gridElement.clientHeight / rowCount / this.aspectRatio);
    });
    gridElement.style.setProperty("--columns", widths.indexOf(Math.max(...widths)) + 1);
  }

  // The steps are 1, FIRST_MAGNIFICATION and, for a file that this still reduces, at least its full resolution.
  #listMagnifications() {
    const { offsetWidth, offsetHeight } = zoomImage.parentElement;
    const fullScale = Math.ceil(Math.max(zoomImage.naturalWidth / offsetWidth, zoomImage.naturalHeight / offsetHeight));
    const steps = [1, FIRST_MAGNIFICATION];
    return fullScale > FIRST_MAGNIFICATION ? [...steps, Math.max(fullScale, 2 * FIRST_MAGNIFICATION)] : steps;
  }

  #setMagnification(magnification) {
    this.#magnification = magnification;
    zoomImage.style.width = zoomImage.style.height = `${100 * magnification}%`;
    zoomImage.style.cursor = magnification > 1 && magnification >= this.#listMagnifications().at(-1) ? "zoom-out" : "";
  }

  // The point under the pointer stays there.
  #stepMagnification({ offsetX, offsetY }) {
    const viewport = zoomImage.parentElement;
    const { scrollLeft, scrollTop } = viewport;
    const { clientWidth, clientHeight } = zoomImage;
    this.#setMagnification(this.#listMagnifications().find((step) => step > this.#magnification) ?? 1);
    viewport.scrollTo(
      scrollLeft + offsetX * (zoomImage.clientWidth / clientWidth - 1),
      scrollTop + offsetY * (zoomImage.clientHeight / clientHeight - 1),
    );
  }
}
