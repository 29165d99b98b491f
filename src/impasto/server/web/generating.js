// One job, from the button to the gallery. It runs on the server whether or not the page stays open.

import { call, follow, remove, Unavailable } from "./api.js";
import { $, reporting, setBusy } from "./dom.js";
import * as gallery from "./gallery.js";
import { showNotes } from "./plan.js";
import * as references from "./references.js";
import * as settings from "./settings.js";
import * as source from "./source.js";

const JOBS = "impasto/v1/jobs";
const PAUSE = 1000; // milliseconds between tries to reach the server
let running; // the promise of the job that is being followed
let isShared; // whether the server cannot tell this browser from others

/** Returns whether the job was stopped. */
async function watch({ id, prompt }) {
  const notes = [];
  for await (const event of follow(`${JOBS}/${id}/events`)) {
    if (event.type === "progress") {
      $("progress").value = event.fraction;
      $("status").textContent = event.total > 1 ? `${event.task}, ${event.done} of ${event.total}` : event.task;
    } else if (event.type === "preview") {
      gallery.preview(`data:image/png;base64,${event.image}`);
    } else if (event.type === "note" && !/^Pass \d/.test(event.text)) { // the plan shows those
      notes.push(event.text);
      showNotes(notes);
    } else if (event.type === "picture") {
      gallery.add(event.path, event.parameters, prompt);
    } else if (event.type === "done") {
      return event.interrupted;
    }
  }
}

async function watchThroughOutages(job) {
  for (;;) {
    try {
      return await watch(job);
    } catch (error) {
      if (!(error instanceof Unavailable)) throw error;
      $("status").textContent = "Waiting for the server. The job goes on when it is back.";
      await new Promise((resolve) => setTimeout(resolve, PAUSE));
    }
  }
}

async function run(accepted) {
  let stopped = false;
  running = accepted;
  setBusy($("run"), $("stop"), true);
  Object.assign($("progress"), { hidden: false, value: 0 });
  $("frame").scrollIntoView({ block: "nearest" });
  try {
    stopped = await watchThroughOutages(await accepted);
  } finally {
    running = undefined;
    setBusy($("run"), $("stop"), false);
    $("progress").hidden = true;
    gallery.choose();
    if (stopped) $("status").textContent = "Stopped.";
  }
}

async function submit() {
  if (isShared) throw new Error("Allow cookies for this page and reload it, or others would see your pictures.");
  return call(JOBS, { ...settings.request(), ...source.request(), ...references.request() });
}

const stop = () => running && reporting($("problem"), async () => remove(`${JOBS}/${(await running).id}`));

/** Follows the job that was left running among these, or tells why the last one failed while the page was closed. */
export async function rejoin(user, jobs) {
  isShared = user.is_shared;
  const active = jobs.find(({ status }) => status === "queued" || status === "running");
  if (running) return;
  if (active) await run(active);
  else if (jobs[0]?.error) throw new Error(`Your last job failed. ${jobs[0].error.text}`);
}

export function start() {
  settings.form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) reporting($("problem"), () => run(submit()));
  });
  $("stop").addEventListener("click", stop);
  addEventListener("keydown", (event) => {
    if ($("generate-view").hidden) return;
    if (event.key === "Escape") stop();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      settings.form.requestSubmit();
    }
  });
}
