// The mask editor: its tools, its view, and what a mouse, a pen and fingers do in it.

import { $ } from "./dom.js";
import * as mask from "./mask.js";

const [dialog, easel, cursor] = [$("editor"), $("easel"), $("cursor")];
const [MARGIN, MOST_ZOOM, ZOOM_STEP] = [12, 32, 1.5];
const [LEFT, MIDDLE, RIGHT, PEN_END] = [0, 1, 2, 5];
const pointers = new Map(); // the place of each that is down
const view = { x: 0, y: 0, scale: 1 };
let tool = "brush";
let fitted, stroke, isSpaceDown;

export function open() {
  $("editor-problem").textContent = "";
  dialog.showModal();
  choose("brush");
  showHistory();
  fit();
}

export function showHistory() {
  $("undo").setAttribute("aria-disabled", !mask.canUndo());
  $("redo").setAttribute("aria-disabled", !mask.canRedo());
}

function choose(name) {
  tool = name;
  for (const button of dialog.querySelectorAll("[data-tool]")) button.setAttribute("aria-pressed", button.dataset.tool === name);
  easel.classList.toggle("moving", name === "move");
}

/** Some of the picture always stays in the middle, so that it cannot be lost. */
function place(x, y, scale) {
  const within = (at, room, length) => Math.min(room / 2, Math.max(room / 2 - length * scale, at));
  Object.assign(view, { x: within(x, easel.clientWidth, mask.surface.width), y: within(y, easel.clientHeight, mask.surface.height), scale });
  $("sheet").style.transform = `translate(${view.x}px, ${view.y}px) scale(${scale})`;
}

function fit() {
  const [{ width, height }, { clientWidth, clientHeight }] = [mask.surface, easel];
  fitted = Math.min((clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height);
  place((clientWidth - width * fitted) / 2, (clientHeight - height * fitted) / 2, fitted);
}

const onMask = ([x, y]) => [(x - view.x) / view.scale, (y - view.y) / view.scale];

/** Zooms, and brings what was at `from` to `to`. */
function zoom(factor, from = [easel.clientWidth / 2, easel.clientHeight / 2], to = from) {
  const scale = Math.min(fitted * MOST_ZOOM, Math.max(fitted / 2, view.scale * factor));
  const [x, y] = onMask(from);
  place(to[0] - x * scale, to[1] - y * scale, scale);
}

function pointOf({ clientX, clientY }) {
  const { left, top } = easel.getBoundingClientRect();
  return [clientX - left, clientY - top];
}

function press(event) {
  if (stroke && event.pointerType === "touch" && stroke.pointerType === "pen") return; // the hand that holds it
  easel.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, pointOf(event));
  if (stroke) mask.redraw(); // a second finger shows that the first was not meant to paint
  stroke = undefined;
  if (pointers.size > 1 || tool === "move" || isSpaceDown || ![LEFT, RIGHT, PEN_END].includes(event.button)) return;
  const erases = tool === "eraser" || event.button !== LEFT;
  stroke = { ...mask.stroke(onMask(pointOf(event)), $("brush").value / view.scale, erases), pointerType: event.pointerType };
}

function move(event) {
  const [from, to] = [pointers.get(event.pointerId), pointOf(event)];
  cursor.hidden = tool === "move" || event.pointerType === "touch";
  Object.assign(cursor.style, { left: `${to[0]}px`, top: `${to[1]}px` });
  if (!from) return;
  pointers.set(event.pointerId, to);
  const other = [...pointers.values()].find((point) => point !== to);
  const between = (point) => [(point[0] + other[0]) / 2, (point[1] + other[1]) / 2];
  const apart = (point) => Math.max(1, Math.hypot(point[0] - other[0], point[1] - other[1]));
  if (stroke) for (const each of [...(event.getCoalescedEvents?.() ?? []), event]) stroke.extend(onMask(pointOf(each)));
  else if (other) zoom(apart(to) / apart(from), between(from), between(to));
  else zoom(1, from, to);
}

function release(event) {
  if (!pointers.delete(event.pointerId)) return;
  stroke?.finish();
  stroke = undefined;
}

function resizeBrush(factor = 1) {
  const brush = $("brush");
  brush.value = factor > 1 ? Math.ceil(brush.value * factor) : Math.floor(brush.value * factor);
  cursor.style.width = cursor.style.height = `${brush.value}px`;
}

function onKey(event) {
  const key = event.key.toLowerCase();
  const plain = {
    ...{ b: () => choose("brush"), e: () => choose("eraser"), m: () => choose("move") },
    ...{ "[": () => resizeBrush(0.8), "]": () => resizeBrush(1.25) },
    ...{ "+": () => zoom(ZOOM_STEP), "-": () => zoom(1 / ZOOM_STEP), 0: fit },
    " ": event.target === easel && (() => (isSpaceDown = true)),
  };
  const act = (event.ctrlKey || event.metaKey ? { z: event.shiftKey ? mask.redo : mask.undo, y: mask.redo } : plain)[key];
  if (!act || stroke) return;
  event.preventDefault();
  act();
}

export function start() {
  for (const button of dialog.querySelectorAll("[data-tool]")) button.addEventListener("click", () => choose(button.dataset.tool));
  const buttons = {
    ...{ undo: mask.undo, redo: mask.redo, "invert-mask": mask.invert, "clear-mask": mask.clear },
    ...{ "zoom-in": () => zoom(ZOOM_STEP), "zoom-out": () => zoom(1 / ZOOM_STEP), "zoom-fit": fit },
    "close-editor": () => dialog.close(),
  };
  for (const [id, act] of Object.entries(buttons)) $(id).addEventListener("click", () => act());
  $("brush").addEventListener("input", () => resizeBrush());
  resizeBrush();

  easel.addEventListener("pointerdown", press);
  easel.addEventListener("pointermove", move);
  for (const kind of ["pointerup", "pointercancel", "lostpointercapture"]) easel.addEventListener(kind, release);
  easel.addEventListener("pointerleave", () => (cursor.hidden = true));
  easel.addEventListener("contextmenu", (event) => event.preventDefault());
  easel.addEventListener("mousedown", (event) => event.button === MIDDLE && event.preventDefault()); // or the browser scrolls
  easel.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY * (event.ctrlKey ? 0.01 : 0.002)), pointOf(event)); // a touchpad's pinch comes with Ctrl
  });
  dialog.addEventListener("keydown", onKey);
  dialog.addEventListener("keyup", (event) => event.key === " " && (isSpaceDown = false));
  addEventListener("resize", () => dialog.open && fit());
}
