// The image that a job starts from, with its mask.

import * as archive from "./archive.js";
import { $, reveal } from "./dom.js";
import * as editor from "./editor.js";
import * as mask from "./mask.js";
import { notify, onClick, showError, Unready } from "./messages.js";
import { chooseFile, pngBlob, read, sendFile } from "./pictures.js";
import { announce, fields, form, inSteps, onChange, set, sourceUse, usual } from "./settings.js";

export const LARGE = 4; // times the model's usual area
const PREVIEW_SIDE = 720;
let picture; // with `before`, the form's size before it came
let isAwaited; // whether restored settings wait for their image

export const name = () => picture?.name;
const size = () => [fields.width.value, fields.height.value];
const isCloseUp = () => fields.only_masked.value === "true";
export const isMasked = () => Boolean(picture && mask.asUri());

/** The size at which a model works on a whole picture: its own, or for a large one the model's usual area. */
function workingSize({ width, height }) {
  const excess = (width * height) / (usual.width * usual.height);
  return [width, height].map((side) => inSteps(excess > LARGE ? side / Math.sqrt(excess) : side));
}

function resize([width, height]) {
  set("width", width);
  set("height", height);
}

/** The form takes the picture's size, unless it holds settings that were restored and wait for this picture. */
export async function use(file) {
  const brought = { ...(await read(file)), before: picture?.before ?? size() };
  if (isMasked()) offerUndo(`${picture.name} and its mask are replaced.`);
  else notify();
  await keep(brought, null);
  if (!sourceUse()) set("source_use", "redraw");
  if (!sourceUse() || !isAwaited) {
    set("only_masked", false);
    resize(workingSize(picture));
  }
  isAwaited = false;
  switchOn(true);
  reveal($("edit-mask"));
}

export const awaitImage = () => (isAwaited = true);

export async function retouch(file) {
  switchOn(false);
  await use(file);
  editor.open();
}

async function remove() {
  offerUndo(`${picture.name} is removed.`);
  if (fields.use_source.checked) resize(picture.before);
  await keep(null, null);
  switchOn(false);
  $("choose-source").focus();
}

function offerUndo(text) {
  const [last, painted, lastSize] = [picture, mask.saved(), size()];
  const Undo = async () => {
    await keep(last, painted);
    resize(lastSize);
    switchOn(true);
  };
  notify(text, { Undo });
}

/** Switched on with no image, the form asks for one. */
function switchOn(isOn) {
  set("use_source", isOn);
  announce();
}

async function open(brought, painted) {
  const [bitmap, kept] = await Promise.all([brought?.preview, painted && pngBlob(painted)].map((blob) => blob && createImageBitmap(blob)));
  picture = brought;
  if (!brought) return;
  Object.assign($("source"), { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0);
  mask.reset(bitmap.width, bitmap.height, kept);
}

async function keep(brought, painted) {
  await open(brought, painted);
  Promise.all([archive.remember("source", brought), archive.remember("mask", painted)]).catch(showError);
}

function drawPreview(hasMask) {
  const scale = PREVIEW_SIDE / Math.max(mask.surface.width, mask.surface.height);
  const [width, height] = [mask.surface.width, mask.surface.height].map((side) => Math.max(1, side * scale));
  const preview = Object.assign($("source-preview").firstChild, { width, height }).getContext("2d");
  preview.drawImage($("source"), 0, 0, width, height);
  preview.globalAlpha = 0.55;
  if (hasMask) preview.drawImage(mask.surface, 0, 0, width, height);
}

function show() {
  const use = sourceUse();
  const hasMask = use === "redraw" && isMasked();
  const states = [use, hasMask && "mask", hasMask && isCloseUp() && "close-up"];
  $("source-switch").hidden = !picture && !use;
  $("source-tools").hidden = !(picture && use);
  $("edit-mask").hidden = $("source-preview").disabled = !picture || use !== "redraw";
  $("remove-source").hidden = !picture;
  $("source-state").textContent = !use ? "" : !picture ? "Needs its image" : `${picture.name}${hasMask ? ", masked" : ""}`;
  for (const each of $("source-tools").querySelectorAll("[data-for]")) each.hidden = !each.dataset.for.split(" ").some((state) => states.includes(state));
  $("source-hint").textContent = hasMask ? `The result keeps this image's ${picture.width} × ${picture.height}.` : use === "upscale" ? "Hires fix, below, says how." : "";
  if (picture) drawPreview(hasMask);
}

async function loadMask() {
  const file = await chooseFile();
  const [{ preview }] = await sendFile("source", file, "mask", { image: picture.image });
  if (!mask.load(await createImageBitmap(pngBlob(preview)))) {
    throw new Error(`${file.name} marks nothing to repaint. Paint the parts that should change white.`);
  }
}

/** What a request starts from, if anything. */
export function chosen(content) {
  if (!sourceUse()) return undefined;
  if (!picture) throw new Unready("Choose the image to start from, or untick “Start from an image”.", $("choose-source"));
  const isRedrawn = sourceUse() === "redraw"; // otherwise its own size gives the job's
  return { image: content(picture, !isRedrawn), width: picture.width, height: picture.height, mask: isRedrawn && mask.asUri() };
}

export async function start() {
  onClick("choose-source", async () => use(await chooseFile()));
  onClick("remove-source", remove);
  onClick("choose-mask", loadMask, $("editor-problem"));
  for (const id of ["edit-mask", "source-preview"]) onClick(id, editor.open);
  editor.start();
  mask.onChange(() => {
    editor.showHistory();
    archive.remember("mask", mask.saved()).catch((error) => showError(error, $("editor-problem")));
  });
  $("editor").addEventListener("close", announce);
  fields.only_masked.addEventListener("input", () => resize(isCloseUp() ? [usual.width, usual.height] : workingSize(picture)));
  form.addEventListener("submit", () => (isAwaited &&= !picture));
  onChange(show);
  await open(...(await Promise.all(["source", "mask"].map(archive.recall))));
  isAwaited = !picture;
}
