// The form for a new video.

import { api, connectForm, fromTemplate, shortEdge } from "./common.js";

const STORAGE_KEY = "h3run.compose";
const REMEMBERED = ["prompt", "aspect", "preset", "seconds", "short_edge", "passes", "seed", "takes"];
/** The largest file that is sent for a plan. A plan is asked for after every edit, so larger ones are left out. */
const PLANNED_FILE_BYTES_MAX = 16 << 20;
/** What each kind of file can be used as. Each is a key of the request, and its name on the page. */
const ROLES = {
  image: [["image", "First frame"], ["last_image", "Last frame"], ["reference_image", "Reference"]],
  video: [["reference_video", "Reference"], ["continue", "To continue"]],
  audio: [["soundtrack", "Soundtrack"], ["music", "Music"], ["reference_audio", "Reference"]],
};

const form = document.getElementById("compose");
const attachments = new Map();
let server, planSoon;

export function startComposing(onQueued) {
  planSoon = connectForm(form, requestOf, onQueued);
  form.addEventListener("input", remember);

  const [picker, drop] = ["files", "drop"].map((id) => document.getElementById(id));
  picker.addEventListener("change", () => {
    [...picker.files].forEach(attach);
    picker.value = "";
  });
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      drop.classList.toggle("over", name === "dragover");
      if (name === "drop") [...event.dataTransfer.files].forEach(attach);
    });
  }
  form.addEventListener("paste", (event) => [...event.clipboardData.files].forEach(attach));
  document.getElementById("structure").addEventListener("click", useStructure);
  return planSoon;
}

/** Fills in the server's defaults and LoRAs, and then what was chosen last in this browser. */
export function offer(description) {
  server = description;
  const own = shortEdge(server.size);
  const edges = [...new Set(own < 480 ? [own, 2 * own] : [480, 768, own])].sort((a, b) => a - b);
  form.elements.short_edge.replaceChildren(...edges.map((edge) => new Option(`${edge}p`, edge === own ? "" : edge, false, edge === own)));
  form.elements.seconds.placeholder = (server.frames / 24).toFixed(1);
  form.elements.preset.value = server.settings.preset?.[0] ?? "exact";

  let saved = JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "{}");
  // Choices that were made under other defaults would hide the server's new preset and LoRAs.
  if (saved.defaults !== JSON.stringify(server.settings)) saved = { prompt: saved.prompt ?? "" };
  for (const name of REMEMBERED.filter((name) => name in saved)) form.elements[name].value = saved[name];
  if (form.elements.short_edge.selectedIndex < 0) form.elements.short_edge.value = "";
  const chosen = saved.loras ?? server.settings.lora ?? [];
  const loras = document.getElementById("loras");
  loras.hidden = server.loras.length === 0;
  loras.querySelector("ul").replaceChildren(...server.loras.map((name) => loraRow(name, chosen)));
  planSoon();
}

/** The row of one LoRA. `chosen` has the ticked ones, each as in "name:0.8" or "name:0.8:stacked". */
function loraRow(name, chosen) {
  const row = fromTemplate("lora");
  const [box, strength] = row.querySelectorAll("input");
  const [value, ...rest] = chosen.find((text) => text.startsWith(`${name}:`))?.slice(name.length + 1).split(":") ?? [];
  Object.assign(row.dataset, { name, ending: rest.map((part) => `:${part}`).join("") });
  Object.assign(row.querySelector(".name"), { textContent: name.replace(/\.safetensors$/, ""), title: name });
  box.checked = value !== undefined;
  Object.assign(strength, { value: value ?? 1, ariaLabel: `Strength of ${name}` });
  return row;
}

function chosenLoras() {
  const rows = [...form.querySelectorAll("#loras li:has(:checked)")];
  return rows.map((row) => `${row.dataset.name}:${row.querySelector("[type=number]").value || 1}${row.dataset.ending}`);
}

function remember() {
  const saved = Object.fromEntries(REMEMBERED.map((name) => [name, form.elements[name].value]));
  const defaults = JSON.stringify(server.settings);
  localStorage.setItem(STORAGE_KEY, JSON.stringify({ ...saved, loras: chosenLoras(), defaults }));
}

function attach(file) {
  if (file.size > server.upload_bytes_max) {
    form.querySelector(".error").textContent = `${file.name} is larger than this server takes.`;
    return;
  }
  const row = fromTemplate("attachment");
  const [picture, role, remove] = ["img", "select", "button"].map((part) => row.querySelector(part));
  // Browsers give no type for some photos, such as HEIC.
  const roles = ROLES[file.type.split("/")[0]] ?? ROLES.image;
  const taken = [...attachments.keys()].map((other) => other.querySelector("select").value);
  role.append(...roles.map(([key, name]) => new Option(name, key)));
  role.value = (roles.find(([key]) => key.startsWith("reference") || !taken.includes(key)) ?? roles[0])[0];
  role.ariaLabel = `Use of ${file.name}`;
  row.querySelector(".name").textContent = file.name;
  if (roles === ROLES.image) {
    picture.addEventListener("load", () => (picture.hidden = false));
    picture.src = URL.createObjectURL(file);
  }
  remove.ariaLabel = `Remove ${file.name}`;
  remove.addEventListener("click", () => {
    URL.revokeObjectURL(picture.src);
    attachments.delete(row);
    row.remove();
    document.getElementById("files").focus();
    planSoon();
  });
  attachments.set(row, file);
  document.getElementById("attachments").append(row);
  planSoon();
}

function requestOf(onlyPlans) {
  const body = new FormData();
  const value = (name) => form.elements[name].value;
  for (const name of ["prompt", "aspect", "preset", "seconds", "short_edge", "passes"]) {
    if (value(name).trim()) body.append(name, value(name));
  }
  // A shape replaces the server's --width and --height, so the size that the form shows must be sent with it.
  if (value("aspect") && !value("short_edge") && !server.settings.short_edge) {
    body.append("short_edge", shortEdge(server.size));
  }
  const [seed, takes] = [Number(value("seed")), Number(value("takes")) || 1];
  body.append("seeds", value("seed") ? `${seed}-${seed + takes - 1}` : `random:${takes}`);
  // An empty one says that the server's own LoRAs are not wanted.
  for (const lora of ["", ...chosenLoras()]) body.append("lora", lora);
  for (const [row, file] of attachments) {
    if (!onlyPlans || file.size <= PLANNED_FILE_BYTES_MAX) body.append(row.querySelector("select").value, file);
  }
  return { path: "videos", body };
}

async function useStructure() {
  try {
    const plan = await api("POST", "videos?plan=true", { body: requestOf(false).body });
    const prompt = form.elements.prompt;
    prompt.focus();
    prompt.select();
    // Unlike setting the value, this can be undone.
    document.execCommand("insertText", false, plan.skeleton);
    prompt.rows = 12;
  } catch (cause) {
    form.querySelector(".error").textContent = cause.message;
  }
}
