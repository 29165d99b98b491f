// The mask: what has been painted on it, and the way back. Its canvas is opaque where the image is to change.

import { $, canvas } from "./dom.js";

export const surface = $("mask");
const paint = surface.getContext("2d", { willReadFrequently: true });
let first; // the mask that the page started with
let done = []; // functions that paint, from which any earlier state is drawn again
let undone = [];
let ink, uri, listener;

export const onChange = (given) => (listener = given);
export const canUndo = () => done.length > 0;
export const canRedo = () => undone.length > 0;

/** Stripes of a bright and a dark colour, of which one shows on any picture. */
function stripes() {
  const period = 2 * Math.max(3, Math.round(Math.max(surface.width, surface.height) / 160));
  const tile = canvas(period, period).getContext("2d");
  for (let y = 0; y < period; y++) {
    for (let x = 0; x < period; x++) {
      tile.fillStyle = (x + y) % period < period * 0.7 ? "#ff2e9a" : "#5a0033";
      tile.fillRect(x, y, 1, 1);
    }
  }
  return paint.createPattern(tile.canvas, "repeat");
}

/** Starts a mask for another image. `kept` is a bitmap of one that was saved. */
export function reset(width, height, kept) {
  Object.assign(surface, { width, height });
  [ink, first, done, undone] = [stripes(), kept, [], []];
  redraw();
}

function cover(operation) {
  Object.assign(paint, { globalCompositeOperation: operation, fillStyle: ink });
  paint.fillRect(0, 0, surface.width, surface.height);
}

const wipe = () => paint.clearRect(0, 0, surface.width, surface.height);

function replaceWith(layer) {
  paint.globalCompositeOperation = "copy";
  paint.drawImage(layer, 0, 0);
  cover("source-in");
}

/** Draws all that has been done, and so takes back a stroke that was not finished. */
export function redraw() {
  if (first) replaceWith(first);
  else wipe();
  for (const step of done) step();
  uri = undefined;
}

function record(step) {
  done.push(step);
  [undone, uri] = [[], undefined];
  listener();
}

const apply = (step) => (step(), record(step));
export const clear = () => apply(wipe);
export const invert = () => apply(() => cover("xor"));

function shift(from, to) {
  if (!from.length) return;
  to.push(from.pop());
  redraw();
  listener();
}

export const undo = () => shift(done, undone);
export const redo = () => shift(undone, done);

/** Starts a stroke. Points and the width are in the mask's pixels. */
export function stroke(start, lineWidth, erases) {
  const points = [start];
  const segment = (at) => {
    const globalCompositeOperation = erases ? "destination-out" : "source-over";
    Object.assign(paint, { globalCompositeOperation, strokeStyle: ink, lineCap: "round", lineWidth });
    paint.beginPath();
    paint.moveTo(...points[Math.max(0, at - 1)]);
    paint.lineTo(points[at][0] + 0.01, points[at][1]); // a line of no length is not drawn
    paint.stroke();
  };
  segment(0);
  return {
    extend: (point) => segment(points.push(point) - 1),
    finish: () => record(() => points.forEach((_, at) => segment(at))),
  };
}

function marksAny({ data }) {
  for (let at = 3; at < data.length; at += 4) if (data[at] >= 128) return true;
  return false;
}

/** Takes a grey picture that is white where the image is to change. False if it is so nowhere. */
export function load(grey) {
  const layer = canvas(surface.width, surface.height).getContext("2d");
  layer.drawImage(grey, 0, 0, surface.width, surface.height);
  const pixels = layer.getImageData(0, 0, surface.width, surface.height);
  for (let at = 0; at < pixels.data.length; at += 4) pixels.data[at + 3] = pixels.data[at];
  if (!marksAny(pixels)) return false;
  layer.putImageData(pixels, 0, 0);
  apply(() => replaceWith(layer.canvas));
  return true;
}

function flattened() {
  const flat = canvas(surface.width, surface.height).getContext("2d");
  flat.drawImage(surface, 0, 0);
  for (const [globalCompositeOperation, fillStyle] of [["source-in", "#fff"], ["destination-over", "#000"]]) {
    Object.assign(flat, { globalCompositeOperation, fillStyle });
    flat.fillRect(0, 0, surface.width, surface.height);
  }
  return flat.canvas.toDataURL();
}

/** White on black, or empty if nothing is painted. */
export const asUri = () => (uri ??= marksAny(paint.getImageData(0, 0, surface.width, surface.height)) ? flattened() : "");

/** The canvas as a PNG in base64. A blob would come only when the browser is idle, perhaps after the next change. */
export const saved = () => surface.toDataURL().split(",")[1];
