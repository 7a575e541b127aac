// The queue and the gallery, and what can be made from a finished video.

import { api, connectForm, duration, fromTemplate, shortEdge, sizeAndLength } from "./common.js";

const PAGE_LENGTH = 24;
const STAGES = {
  vision: "Looking at the pictures",
  text: "Reading the prompt",
  video_encode: "Encoding the pictures",
  audio_encode: "Encoding the sound",
  upscale: "Enlarging",
  video_decode: "Decoding the picture",
  audio_decode: "Decoding the sound",
};
const TITLES = { continue: "Continue the video", redo: "Redo a range", upscale: "Upscale the video" };

const [queue, gallery, more, notice, dialog] = ["queue", "gallery", "more", "notice", "follow-up"].map((id) => document.getElementById(id));
const followUp = dialog.querySelector("form");
/** Each video that is shown, with its card, by its id. */
const shown = new Map();
/** The ids that events have changed or deleted. A list that was asked for earlier must not overwrite them. */
const changed = new Set();
let oldestListed, following;

const planFollowUp = connectForm(followUp, followUpRequest, (video) => {
  dialog.close();
  showQueued(video);
});
followUp.querySelector(".close").addEventListener("click", () => dialog.close());
more.addEventListener("click", () => attempt(() => list(oldestListed)));

async function attempt(work) {
  notice.textContent = await work().then(() => "", (cause) => cause.message);
}

/** Shows a page of the list, and goes on for as long as that has jobs that are not finished. Returns the ids. */
async function list(after) {
  const page = await api("GET", `videos?limit=${PAGE_LENGTH}${after ? `&after=${after}` : ""}`);
  page.data.filter((video) => !changed.has(video.id)).forEach(draw);
  oldestListed = page.last_id;
  more.hidden = !page.has_more;
  const ids = page.data.map((video) => video.id);
  const goesOn = page.has_more && page.data.some((video) => video.completed_at === null);
  return goesOn ? [...ids, ...(await list(oldestListed))] : ids;
}

/** Makes the page agree with the server, after events may have been missed. */
export async function refresh() {
  changed.clear();
  const listed = new Set(await list());
  [...shown.keys()].filter((id) => !listed.has(id) && !changed.has(id)).forEach(remove);
  changed.clear();
}

export function show(video) {
  changed.add(video.id);
  draw(video);
}

/** Shows a job that was just submitted, unless an event has already told more of it. */
export function showQueued(video) {
  if (!shown.has(video.id) && !changed.has(video.id)) draw(video);
  shown.get(video.id)?.card.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

export function remove(id) {
  changed.add(id);
  shown.get(id)?.card.remove();
  shown.delete(id);
  showSections();
}

function showSections() {
  queue.hidden = !queue.querySelector("li");
  gallery.querySelector(".empty").hidden = Boolean(gallery.querySelector("li"));
}

function draw(video) {
  const isCompleted = video.status === "completed";
  const section = (isCompleted ? gallery : queue).querySelector("ul");
  let card = shown.get(video.id)?.card;
  if (card?.parentNode !== section) {
    card?.remove();
    card = isCompleted ? videoCard(video) : fromTemplate("job");
    Object.assign(card.dataset, { id: video.id, number: video.number });
    Object.assign(card.querySelector(".prompt"), { textContent: video.prompt, title: video.prompt });
    for (const button of card.querySelectorAll("[data-action]")) {
      button.addEventListener("click", () => attempt(() => act(button.dataset.action, shown.get(video.id))));
    }
    // The gallery has the newest first, and the queue the next to run.
    const isBefore = (other) => video.number > Number(other.dataset.number) === isCompleted;
    section.insertBefore(card, [...section.children].find(isBefore) ?? null);
  }
  shown.set(video.id, { video, card });
  if (!isCompleted) drawJob(card, video);
  showSections();
}

function factsOf(video) {
  return [...sizeAndLength(video), `seed ${video.seed}`, ...(video.settings.preset ?? [])];
}

function videoCard(video) {
  const card = fromTemplate("video");
  const content = `v1/videos/${video.id}/content`;
  Object.assign(card.querySelector("video"), { src: content, poster: `${content}?variant=thumbnail`, ariaLabel: video.prompt });
  card.querySelector("a").href = content;
  card.querySelector(".facts").textContent = factsOf(video).join(" · ");
  card.querySelector("[data-action=upscale]").hidden = upscaleEdges(video).length === 0;
  return card;
}

function drawJob(card, video) {
  const state = [];
  if (video.status === "queued") state.push(video.estimated_seconds ? `Waiting, then about ${duration(video.estimated_seconds)}` : "Waiting");
  if (video.status === "in_progress") {
    state.push(video.passes ? `Pass ${Math.min(video.passes_done + 1, video.passes)} of ${video.passes}` : (STAGES[video.stage] ?? "Preparing"));
    if (video.seconds_left) state.push(`${duration(video.seconds_left)} left`);
  }
  card.querySelector(".facts").textContent = [...state, ...factsOf(video)].join(" · ");
  card.querySelector(".error").textContent = video.error?.message ?? "";
  card.querySelector("button").textContent = video.status === "failed" ? "Dismiss" : "Cancel";
  Object.assign(card.querySelector("progress"), { value: video.progress, hidden: video.status !== "in_progress" });

  const preview = card.querySelector("img");
  if (video.preview_pass && preview.dataset.pass !== String(video.preview_pass)) {
    preview.dataset.pass = video.preview_pass;
    preview.onload = () => (preview.hidden = false);
    preview.src = `v1/videos/${video.id}/content?variant=preview&pass=${video.preview_pass}`;
  }
}

async function act(action, { video, card }) {
  if (action === "again") {
    showQueued(await api("POST", `videos/${video.id}/remix`, { body: { seed: "random" } }));
  } else if (action !== "delete") {
    openFollowUp(action, video, card.querySelector("video").currentTime);
  } else if (video.status !== "completed" || confirm("Delete this video from the server?")) {
    await api("DELETE", `videos/${video.id}`);
    remove(video.id);
  }
}

function upscaleEdges(video) {
  const own = shortEdge(video.size);
  return own < 360 ? [2 * own] : [1080, 1440].filter((edge) => edge > own);
}

/** Opens the dialog to continue, redo or upscale. A range to redo begins at `pausedAt`, the player's position. */
function openFollowUp(action, video, pausedAt) {
  following = { action, video };
  const { prompt, start, end, short_edge: edge } = followUp.elements;
  followUp.querySelector("h2").textContent = TITLES[action];
  for (const part of followUp.querySelectorAll("fieldset")) part.hidden = part.disabled = part.dataset.action !== action;
  for (const part of followUp.querySelectorAll(".estimate, .warnings, .error")) part.replaceChildren();
  const first = Math.max(0, Math.min(pausedAt, video.seconds - 1));
  [prompt.value, start.value, end.value] = [video.prompt, first.toFixed(1), Math.min(first + 1, video.seconds).toFixed(1)];
  edge.replaceChildren(...upscaleEdges(video).map((pixels) => new Option(`${pixels}p`, pixels)));
  dialog.showModal();
  planFollowUp();
}

function followUpRequest() {
  const { action, video: { id, prompt } } = following;
  const value = (name) => followUp.elements[name].value;
  // An unchanged prompt is left to the server, which gives each part of a continued video its own.
  const common = { prompt: value("prompt") === prompt ? undefined : value("prompt"), seed: "random" };
  if (action === "continue") return { path: "videos/extensions", body: { ...common, video: { id }, seconds: value("seconds") } };
  if (action === "redo") return { path: "videos/edits", body: { ...common, video: { id }, redo: `${value("start")}:${value("end")}` } };
  return { path: `videos/${id}/upscale`, body: { ...common, short_edge: value("short_edge") } };
}
