// The images of the next message: attached, pasted or dropped. Each has a `name` and a data `url`.

import { button, byId, element, keepingEndInView, onPress } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every turn sends the chat's images again, so a larger file is scaled down.
const LARGE_BYTES = 1_000_000;
const LONGEST_SIDE = 2048;

export const preview = ({ name, url }) =>
  url
    ? Object.assign(element("img", "attached"), { src: url, alt: name })
    : element("span", "muted", `${name} was too large to keep, and is no longer sent.`);

export class Attachments {
  #images = [];
  #isOffered = false;
  #reading = 0;
  #tell;

  /** `tell` gets a note for the user, or an empty one. */
  constructor(tell) {
    this.#tell = tell;
    const [picker, composer] = [byId("image-files"), byId("composer")];
    picker.accept = TYPES.join(",");
    onPress(byId("attach"), () => picker.click());
    picker.addEventListener("change", () => {
      this.#add([...picker.files]);
      picker.value = ""; // The same file can then be chosen again.
    });
    composer.addEventListener("paste", ({ clipboardData }) => {
      // Office programs put a picture of the copied text beside that text.
      if (!clipboardData.types.includes("text/rtf")) this.#add([...clipboardData.files]);
    });
    for (const type of ["dragover", "drop"]) {
      composer.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault(); // The browser would open the file in place of the page.
        if (type === "drop") this.#add([...event.dataTransfer.files]);
      });
    }
  }

  /** They are kept, but hidden, while the chosen model cannot see. */
  offer(isOffered) {
    this.#isOffered = isOffered;
    this.#draw();
  }

  get isReading() {
    return this.#reading > 0;
  }

  get images() {
    return this.#isOffered ? this.#images : [];
  }

  /** Empties the list, and gives what it had. */
  take() {
    const taken = this.images;
    if (this.#isOffered) this.#images = [];
    this.#draw();
    return taken;
  }

  putBack(images) {
    this.#images = [...images, ...this.#images];
    this.#draw();
  }

  async #add(files) {
    if (!files.length) return;
    this.#tell(this.#isOffered ? "" : "This model cannot see images.");
    if (!this.#isOffered) return;
    this.#reading += 1;
    for (const file of files) {
      try {
        const url = await asDataUrl(await fitted(file));
        this.#images = [...this.#images, { name: file.name, url }];
      } catch {
        this.#tell(`${file.name} cannot be read as an image. Use PNG, JPEG, WebP or GIF.`);
      }
    }
    this.#reading -= 1;
    this.#draw();
  }

  #draw() {
    const item = (image) => {
      const remove = button("Remove", "quiet", () => {
        this.#images = this.#images.filter((other) => other !== image);
        this.#draw();
        byId("message").focus();
      });
      remove.ariaLabel = `Remove ${image.name}`;
      return element("li", "", preview(image), remove);
    };
    byId("attach").hidden = !this.#isOffered;
    keepingEndInView(byId("transcript"), () => {
      byId("attachments").hidden = !this.images.length;
      byId("attachments").replaceChildren(...this.images.map(item));
    });
  }
}

async function fitted(file) {
  const bitmap = await createImageBitmap(file);
  if (TYPES.includes(file.type) && file.size <= LARGE_BYTES) return file;
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}

function asDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(blob);
  });
}
