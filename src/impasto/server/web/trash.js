// Deleted pictures wait here for a while, so that they can be brought back.

import { remove } from "./api.js";
import * as archive from "./archive.js";
import { isShown, notify, showError } from "./messages.js";

const STORED = "impasto.trash.1";
const PATIENCE = 15_000; // milliseconds after the last deletion
let waiting = []; // each picture, and the function that puts it back
let timer;

const sentence = () => (waiting.length > 1 ? `Deleted ${waiting.length} pictures.` : "Deleted the picture.");
const destroy = (picture) => (picture.path ? remove(picture.path) : archive.forget(picture));

/** The list is kept, so that a page which is closed in the meantime finishes its work at the next visit. */
function changed() {
  archive.store(STORED, waiting.map(({ picture: { path, id } }) => ({ path, id })));
  clearTimeout(timer);
  if (!waiting.length) return;
  timer = setTimeout(() => empty().catch(showError), PATIENCE);
  notify(sentence(), { Undo: () => (waiting.pop()?.putBack(), changed()) });
}

export function put(picture, putBack) {
  waiting.push({ picture, putBack });
  changed();
}

export const holds = (path) => waiting.some(({ picture }) => picture.path === path);

/** Deletes for good. A picture that the server does not give up comes back. */
export async function empty() {
  if (!waiting.length) return;
  if (isShown(sentence())) notify();
  const attempt = ({ picture, putBack }) =>
    destroy(picture).catch((error) => {
      if (error.status === 404) return;
      putBack();
      throw new Error(`A picture was not deleted. ${error.message}`);
    });
  await Promise.all(waiting.splice(0).map(attempt)).finally(changed);
}

export async function start() {
  addEventListener("pagehide", () => waiting.forEach(({ picture }) => destroy(picture).catch(() => {})));
  await Promise.allSettled(archive.stored(STORED, []).map(destroy));
  changed();
}
