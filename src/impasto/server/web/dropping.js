// Files that are dropped on the page, or pasted into it.

import { $ } from "./dom.js";

const targets = $("targets");
const holdsFile = (event) => event.dataTransfer.types.includes("Files");
const targetOf = (event) => event.target.closest?.("[data-target]") ?? targets.firstElementChild;

function show(event) {
  const [, ...others] = targets.children;
  for (const each of others) each.hidden = Boolean($(`${each.dataset.target}s-section`)?.hidden);
  for (const each of targets.children) each.classList.toggle("over", each === targetOf(event));
  targets.style.setProperty("--others", others.filter((each) => !each.hidden).length);
  targets.hidden = false;
}

/** `take` gets the name of the target, and the file. */
export function onFile(take) {
  addEventListener("dragover", (event) => {
    if (!holdsFile(event)) return;
    event.preventDefault();
    if (!document.querySelector("dialog[open]")) show(event);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || (targets.hidden = true));
  addEventListener("drop", (event) => {
    targets.hidden = true;
    if (!holdsFile(event)) return;
    event.preventDefault();
    if (!document.querySelector("dialog[open]")) take(targetOf(event).dataset.target, event.dataTransfer.files[0]);
  });
  addEventListener("paste", ({ clipboardData }) => {
    // Text that is copied from a document comes with a picture of itself.
    const isPicture = clipboardData.files.length && !clipboardData.types.includes("text/plain");
    if (isPicture && !document.querySelector("dialog[open]")) take("source", clipboardData.files[0]);
  });
}
