// What every part of the page uses. Text from the server or the user goes into `textContent`, and never into HTML.

const PLAN_DELAY_MS = 500;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Calls the API. A `body` is a FormData, or an object to be sent as JSON. */
export async function api(method, path, { body, headers = {}, signal } = {}) {
  if (body && !(body instanceof FormData)) {
    headers = { ...headers, "Content-Type": "application/json" };
    body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${path}`, { method, body, headers, signal }).catch(() => {
    throw new ApiError("The server cannot be reached.", 0);
  });
  const answer = await response.json().catch(() => null);
  if (!response.ok) throw new ApiError(answer?.error?.message ?? response.statusText, response.status);
  return answer;
}

export function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.max(1, Math.round(seconds))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

/** The size and the length of a video or a plan, for people. */
export function sizeAndLength({ size, seconds }) {
  return [size.replace("x", "×"), `${Number(Number(seconds).toFixed(1))} s`];
}

export function shortEdge(size) {
  return Math.min(...size.split("x").map(Number));
}

/**
 * Makes a form show the plan of its request as it is edited, and queue that request when it is submitted.
 * `requestOf(onlyPlans)` gives its path and its body. Returns a function that plans it again.
 */
export function connectForm(form, requestOf, onQueued) {
  const [estimate, warnings, error, button] = [".estimate", ".warnings", ".error", ".primary"].map((part) => form.querySelector(part));
  let timer, latest;

  function showPlan(plan, problem = "") {
    const facts = plan ? [...sizeAndLength(plan), `${plan.passes} ${plan.passes === 1 ? "pass" : "passes"}`] : [];
    if (plan?.estimated_seconds) facts.push(`about ${duration(plan.estimated_seconds * plan.videos)} to make`);
    estimate.textContent = facts.join(" · ");
    warnings.replaceChildren(...(plan?.warnings ?? []).map((text) => Object.assign(document.createElement("li"), { textContent: text })));
    error.textContent = problem;
  }

  function cancelPlan() {
    clearTimeout(timer);
    latest?.abort();
  }

  function planSoon() {
    cancelPlan();
    timer = setTimeout(async () => {
      const { signal } = (latest = new AbortController());
      const { path, body } = requestOf(true);
      const [plan, problem] = await api("POST", `${path}?plan=true`, { body, signal }).then((plan) => [plan], (cause) => [null, cause.message]);
      if (!signal.aborted) showPlan(plan, problem);
    }, PLAN_DELAY_MS);
  }

  form.addEventListener("input", planSoon);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !button.disabled) form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const { path, body } = requestOf(false);
    button.disabled = true;
    try {
      onQueued(await api("POST", path, { body }));
      error.textContent = "";
    } catch (cause) {
      cancelPlan();
      error.textContent = cause.message;
    }
    button.disabled = false;
  });
  return planSoon;
}
