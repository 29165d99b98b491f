// One job, from the button to the gallery. It runs on the server whether or not the page stays open.

import { call, follow, remove, Unavailable } from "./api.js";
import { $, setBusy } from "./dom.js";
import * as gallery from "./gallery.js";
import { notify, reporting } from "./messages.js";
import { whole } from "./pictures.js";
import * as plan from "./plan.js";
import { formBody } from "./request.js";
import { form } from "./settings.js";
import * as trash from "./trash.js";

const JOBS = "impasto/v1/jobs";
const PAUSE = 1000; // milliseconds between tries to reach the server
let running; // the promise of the job that is being followed
let isShared; // whether the server cannot tell this browser from others

/** Returns whether the job was stopped. */
async function watch(job) {
  const notes = [];
  for await (const event of follow(`${JOBS}/${job.id}/events`)) {
    if (event.type === "progress") {
      $("progress").value = event.fraction;
      $("status").textContent = event.total > 1 ? `${event.task}, ${event.done} of ${event.total}` : event.task;
    } else if (event.type === "preview") {
      gallery.preview(`data:image/png;base64,${event.image}`);
    } else if (event.type === "note") {
      notes.push(event.text);
    } else if (event.type === "picture") {
      gallery.add(event.path, event.parameters, { ...job, notes });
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
  running = accepted;
  setBusy($("run"), $("running"), true);
  $("progress").value = 0;
  $("status").textContent = "Sending";
  try {
    const job = await accepted;
    $("frame").scrollIntoView({ block: "nearest" });
    if (await watchThroughOutages(job)) notify("Stopped.");
  } finally {
    running = undefined;
    setBusy($("run"), $("running"), false);
    gallery.choose();
    plan.refresh(); // an engine may have been built or pinned from elsewhere
  }
}

/** Starts the job whose body `makeBody` gives, and follows it to its end. */
export async function generate(makeBody) {
  if (running) throw new Error("A job is running. Wait for it, or stop it.");
  if (isShared) throw new Error("Allow cookies for this page and reload it, or others would see your pictures.");
  const submit = async () => {
    const body = await makeBody();
    notify();
    await trash.empty(); // the job may need their room
    return call(JOBS, body);
  };
  await run(submit());
}

const stop = () => running && reporting(async () => remove(`${JOBS}/${(await running).id}`));

/** Follows the job that was left running among these, or tells why the last one failed while the page was closed. */
export async function rejoin(user, jobs) {
  isShared = user.is_shared;
  const active = jobs.find(({ status }) => status === "queued" || status === "running");
  if (running) return;
  if (active) await run(active);
  else if (jobs[0]?.error) throw new Error(`Your last job failed. ${jobs[0].error.text}`);
}

export function start() {
  form.addEventListener("submit", () => running || reporting(() => generate(() => formBody(whole))));
  $("stop").addEventListener("click", stop);
  addEventListener("keydown", (event) => {
    if ($("generate-view").hidden || document.querySelector("dialog[open], :popover-open")) return; // Escape closes those
    if (event.key === "Escape") stop();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
}
