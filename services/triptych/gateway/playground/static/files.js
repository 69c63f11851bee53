// Takes files from a drop, a paste or a picker, and reads them.

import { request } from "./api.js";
import { element } from "./dom.js";

const SUFFIXES = {
  image: /\.(avif|heic|heif|jp2|psd|tiff?)$/i,
  video: /\.(avi|m2ts|mkv|mov|mts|wmv)$/i,
  audio: /\.(amr|flac|m4a|m4b|opus|wma)$/i,
  file: /\.pdf$/i,
};

/** Returns the input of /v1/models that a file is, or undefined. Browsers give some formats no type. */
export function kindOf(file) {
  if (file.type === "application/pdf") return "file";
  const kinds = Object.keys(SUFFIXES);
  return kinds.find((kind) => file.type.startsWith(`${kind}/`)) ?? kinds.find((kind) => SUFFIXES[kind].test(file.name));
}

export function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
    reader.readAsDataURL(file);
  });
}

export async function loadSample(name) {
  const blob = await (await request(`playground/${name}`)).blob();
  return new File([blob], name, { type: blob.type });
}

/** Returns a picture's element, which removes itself if only the server can read the format. */
export function thumbnail(file) {
  const image = element("img", { src: URL.createObjectURL(file), alt: file.name });
  image.onload = () => URL.revokeObjectURL(image.src);
  image.onerror = () => {
    URL.revokeObjectURL(image.src);
    image.remove();
  };
  return image;
}

/** Calls `onFiles` with the files that are dropped or pasted on a view, or picked after a click on `opener`. */
export function acceptFiles(view, picker, opener, onFiles) {
  opener.onclick = () => picker.click();
  picker.onchange = () => {
    onFiles([...picker.files]);
    picker.value = "";
  };
  const hasFiles = (transfer) => !view.hidden && transfer.types.includes("Files");
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event.dataTransfer)) return;
    event.preventDefault();
    view.classList.add("dropping");
  });
  document.addEventListener("dragleave", () => view.classList.remove("dropping"));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event.dataTransfer)) return;
    event.preventDefault();
    view.classList.remove("dropping");
    onFiles([...event.dataTransfer.files]);
  });
  document.addEventListener("paste", (event) => {
    // Office programs put a picture of the selection beside its text.
    if (!hasFiles(event.clipboardData) || event.clipboardData.types.includes("text/rtf")) return;
    event.preventDefault();
    onFiles([...event.clipboardData.files]);
  });
}
