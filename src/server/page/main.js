// Signs in, and keeps the page in step with the server, through restarts too.

import { api } from "./common.js";
import { offer, startComposing } from "./compose.js";
import { refresh, remove, show, showQueued } from "./videos.js";

const RETRY_MS = 1000;

const [connection, signIn] = ["connection", "sign-in"].map((id) => document.getElementById(id));
const main = document.querySelector("main");
const planSoon = startComposing(showQueued);
let events, retry;

function setConnection(text, isConnected) {
  connection.textContent = text;
  connection.classList.toggle("connected", isConnected);
}

function reconnectSoon() {
  events?.close();
  clearTimeout(retry);
  setConnection("Reconnecting…", false);
  retry = setTimeout(connect, RETRY_MS);
}

/** Connects to the server and follows its events. A `token` is exchanged for a cookie, which scripts cannot read. */
async function connect(token) {
  let server;
  try {
    if (token) await api("POST", "session", { headers: { Authorization: `Bearer ${encodeURIComponent(token)}` } });
    server = await api("GET", "server");
  } catch (cause) {
    if (cause.status !== 401) return reconnectSoon();
    [signIn.hidden, main.hidden] = [false, true];
    signIn.querySelector(".error").textContent = token ? "That is not this server's token." : "";
    return setConnection("Not signed in", false);
  }
  [signIn.hidden, main.hidden] = [true, false];
  offer(server);

  events?.close();
  events = new EventSource("v1/events");
  events.addEventListener("video", ({ data }) => {
    const video = JSON.parse(data);
    show(video);
    // A finished video corrects the server's estimates.
    if (video.status === "completed") planSoon();
  });
  events.addEventListener("deleted", ({ data }) => remove(JSON.parse(data).id));
  events.addEventListener("open", () => refresh().then(() => setConnection(`Running on ${server.device}`, true), reconnectSoon));
  events.addEventListener("error", reconnectSoon);
}

function connectWithLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", location.pathname);
  connect(token);
}

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  connect(signIn.elements.token.value.trim());
});
addEventListener("hashchange", connectWithLink);
connectWithLink();
