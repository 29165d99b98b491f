// The files that the user brings. The server reads them, so the page takes the same as the command line, by the same rules.

import { call } from "./api.js";
import { $, bytes, canvas } from "./dom.js";
import { info } from "./settings.js";

const MOST_SIDE = 2048;
const blanks = new WeakMap();

/** Asks for a file. If the user cancels, the promise never ends. */
export function chooseFile() {
  const input = $("file");
  return new Promise((resolve) => {
    input.value = "";
    input.onchange = () => input.files[0] && resolve(input.files[0]);
    input.click();
  });
}

const dataUri = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. If it is a folder, choose a picture in it.`));
    reader.readAsDataURL(file);
  });

/** Sends a file to a route as the field `key`. Gives the reply and what was sent, or an error that names the file. */
export async function sendFile(route, file, key = "image", more = {}) {
  const most = (info.limits.body_bytes * 3) / 4;
  if (file.size > most) throw new Error(`${file.name} has ${bytes(file.size)}, and the server takes ${bytes(most)}. Shrink it first.`);
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const sent = await dataUri(file);
  const reply = await call(`impasto/v1/${route}`, { ...more, [key]: sent }).catch((error) => {
    error.message = error.message.replace(new RegExp(`^(Cannot \\w+) the ${key}`), (_, start) => `${start} ${file.name}`);
    throw error;
  });
  return [reply, sent];
}

export const pngBlob = (base64) => new Blob([Uint8Array.from(atob(base64), (each) => each.charCodeAt(0))], { type: "image/png" });

/** A picture as the page keeps it: `image` is the file as it was chosen, and `preview` what a browser can show of it. */
export async function read(file) {
  const [{ preview, width, height }, image] = await sendFile("source", file);
  return { name: file.name, image, width, height, preview: pngBlob(preview) };
}

export const whole = (picture) => picture.image;

/** A picture of the same shape, or if `isExact` of the same size, which does for a forecast and takes no time to send. */
export function blank(picture, isExact = false) {
  const { width, height } = picture;
  if (isExact && width * height > info.limits.pixels) throw new Error(`${picture.name} is too large to enlarge. Shrink it first.`);
  const scale = isExact ? 1 : Math.min(1, MOST_SIDE / Math.max(width, height));
  const side = (length) => Math.max(1, Math.round(length * scale));
  if (blanks.get(picture)?.scale !== scale) blanks.set(picture, { scale, uri: canvas(side(width), side(height)).toDataURL() });
  return blanks.get(picture).uri;
}
