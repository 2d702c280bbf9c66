// The annotation bar: selection, keyboard shortcuts, and saving.
// An insect is any element with data-insect. It is selected while aria-pressed is true.

// The annotations that are not labels.
const REJECTED = null;
const UNCERTAIN = "?";
const WITHDRAWN = "";

const annotationBar = document.getElementById("annotation-bar");
const statusMessage = document.getElementById("status-message");
const annotationButtons = [...document.querySelectorAll(".annotation-buttons button")];
let requestQueue = Promise.resolve();
let pendingRequestCount = 0;
// The error of the latest failed request, until a request is added to an empty queue.
let errorText = "";

export const getSelectedInsects = () => [...document.querySelectorAll("[data-insect][aria-pressed=true]")];

export function setSelected(insects, isSelected) {
  for (const insect of insects) insect.setAttribute("aria-pressed", isSelected);
  document.getElementById("selected-count").textContent = getSelectedInsects().length;
}

export function toggleSelected(insect) {
  setSelected([insect], insect.getAttribute("aria-pressed") !== "true");
}

export function showStatus(text, isError = false) {
  statusMessage.textContent = text;
  statusMessage.classList.toggle("error", isError);
}

// Returns undefined for the Confirm button, whose annotation depends on the insect.
export function getButtonAnnotation(button) {
  return "reject" in button.dataset ? REJECTED : button.dataset.annotation;
}

function findButton(insect) {
  const { state, label } = insect.dataset;
  let annotation = label;
  if (state === "rejected") annotation = REJECTED;
  else if (state === "uncertain") annotation = UNCERTAIN;
  else if (!label) return undefined;
  return annotationButtons.find((button) => getButtonAnnotation(button) === annotation);
}

// Gives the insect the color of its annotation's button.
export function updateColor(insect) {
  const button = findButton(insect);
  insect.dataset.color = (button && button.dataset.color) || "";
}

export function getDisplayName(insect) {
  const button = findButton(insect);
  return button ? button.querySelector("span").textContent : insect.dataset.label || "";
}

// Requests are sent one at a time and in order, so that the last annotation of an insect wins.
// `buildBody` is called just before its request is sent. `onResponse` gets the response body, which has an
// `error` if nothing was stored, and may return a text that follows that error, or replaces "Saved."
export function enqueueRequest(url, buildBody, onResponse) {
  if (pendingRequestCount === 0) errorText = "";
  pendingRequestCount += 1;
  showStatus(errorText || annotationBar.dataset.saving, Boolean(errorText));
  requestQueue = requestQueue.then(async () => {
    const result = await postJson(url, buildBody());
    pendingRequestCount -= 1;
    const statusText = onResponse(result);
    if (result.error) errorText = [result.error, statusText].filter(Boolean).join(" ");
    if (errorText) showStatus(errorText, true);
    else if (pendingRequestCount === 0) showStatus(statusText || annotationBar.dataset.saved);
  });
}

async function postJson(url, body) {
  try {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
    const result = await response.json();
    return response.ok ? result : { error: annotationBar.dataset.offline, ...result };
  } catch {
    return { error: annotationBar.dataset.offline };
  }
}

// Resolves to false if a request that is pending now fails. An earlier failure has already been shown.
export async function waitUntilSaved() {
  if (pendingRequestCount === 0) return true;
  while (pendingRequestCount > 0) await requestQueue;
  return !errorText;
}

function getAnnotation({ dataset }) {
  const annotationByState = { unreviewed: WITHDRAWN, rejected: REJECTED, uncertain: UNCERTAIN };
  return dataset.state === "reviewed" ? dataset.label : annotationByState[dataset.state];
}

function getReviewState(annotation) {
  if (annotation === REJECTED) return "rejected";
  if (annotation === UNCERTAIN) return "uncertain";
  return annotation === WITHDRAWN ? "unreviewed" : "reviewed";
}

function applyAnnotation(insect, annotation) {
  const { dataset } = insect;
  dataset.state = getReviewState(annotation);
  dataset.label = dataset.state === "reviewed" ? annotation : dataset.modelLabel || dataset.label || "";
}

// Updates `insects` from the response to `annotations`. After a failure, those without a conflict are selected.
function applyResponse(insects, annotations, { error, current = {}, removed = [] }) {
  const retryableInsects = [];
  for (const insect of insects) {
    const key = insect.dataset.insect;
    if (removed.includes(key)) {
      insect.remove();
    } else if (key in current) {
      applyAnnotation(insect, current[key]);
      insect.dataset.conflict = "";
    } else if (error) {
      retryableInsects.push(insect);
    } else {
      applyAnnotation(insect, annotations[key]);
    }
  }
  setSelected(retryableInsects, true);
}

// Saves the button's annotation for `insects`. Their elements change only once the server has responded.
export function annotateInsects(insects, button, onChanged) {
  const annotations = {};
  const expected = {};
  let sentInsects = [];
  const buildBody = () => {
    // A conflict that was reported while this request was queued has not been seen, and must not be overridden.
    sentInsects = insects.filter((insect) => insect.isConnected && !("conflict" in insect.dataset));
    for (const insect of sentInsects) {
      const { insect: key, label } = insect.dataset;
      annotations[key] = "confirm" in button.dataset ? label : getButtonAnnotation(button);
      expected[key] = getAnnotation(insect);
    }
    return { annotations, expected };
  };
  for (const insect of insects) delete insect.dataset.conflict;
  setSelected(insects, false);
  enqueueRequest(annotationBar.dataset.url, buildBody, (result) => {
    applyResponse(sentInsects, annotations, result);
    onChanged(sentInsects);
    const conflictingInsects = sentInsects.filter((insect) => "conflict" in insect.dataset);
    const names = [...new Set(conflictingInsects.map(getDisplayName))].filter(Boolean);
    return names.length > 0 ? `(${names.join(", ")})` : "";
  });
}

// Calls `listener(button, isFromKeyboard)` when an annotation button is pressed.
export function addAnnotationListener(listener) {
  for (const button of annotationButtons) {
    button.addEventListener("click", (event) => listener(button, event.detail === 0));
  }
}

function handleShortcut(event) {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const activatesFocusedControl = event.key === "Enter" && !event.target.matches("[data-insect], #plate, body");
  if (hasModifier || activatesFocusedControl || event.target.matches("select")) return;
  const key = event.key.toLowerCase();
  const shortcutButtons = [...document.querySelectorAll("[data-key]")];
  const button = shortcutButtons.find(({ dataset }) => dataset.key.toLowerCase() === key);
  if (button && !button.closest("[hidden]")) {
    event.preventDefault();
    button.click();
  }
}

// A clicked button must not take the focus, or Enter would press it again instead of Confirm.
for (const button of document.querySelectorAll("[data-key], .annotation-buttons button")) {
  button.addEventListener("mousedown", (event) => event.preventDefault());
}
document.addEventListener("keydown", handleShortcut);
addEventListener("beforeunload", (event) => {
  if (pendingRequestCount > 0) event.preventDefault();
});
