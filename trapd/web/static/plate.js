// The plate view: a sweep's frames as an SVG mosaic in millimeters, with a circular marker on each insect.

import {
  addAnnotationListener,
  annotateInsects,
  enqueueRequest,
  getButtonAnnotation,
  getDisplayName,
  getSelectedInsects,
  setSelected,
  showStatus,
  toggleSelected,
  updateColor,
} from "./annotations.js";
import { createViewport } from "./viewport.js";

const TAP_RADIUS_PX = 18;
// A frame that is displayed wider than this is loaded at full resolution.
const MAX_THUMBNAIL_WIDTH_PX = 260;
const NEW_MARKER_RADIUS_MM = 2.6;
const getElement = (id) => document.getElementById(id);
const svg = getElement("plate");
let markers = [];
let keyPrefix = "";
let frames = [];
let isAddingInsect = false;
// The position of a missed insect, from the tap until its label is chosen.
let pendingInsect = null;

function appendShape(tag, attributes) {
  const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function addFrame({ boundsMm, hasImage }, index) {
  const [left, top, right, bottom] = boundsMm;
  const url = `${location.pathname}/${index}.jpg`;
  const attributes = { x: left, y: top, width: right - left, height: bottom - top, preserveAspectRatio: "none" };
  const element = hasImage
    ? appendShape("image", { ...attributes, href: `${url}?small` })
    : appendShape("rect", attributes);
  return { left, top, right, bottom, hasImage, url, element };
}

// The array is a `_Marker` of station/views/sweep_views.py.
function addMarker([index, cx, cy, r, label, modelLabel, state, inNight]) {
  const marker = appendShape("circle", { cx, cy, r });
  marker.append(document.createElementNS(svg.namespaceURI, "title"));
  const insect = `${keyPrefix}${index}`;
  Object.assign(marker.dataset, { insect, label, modelLabel: modelLabel || "", state, inNight });
  markers.push(marker);
  renderMarkers([marker]);
  return marker;
}

// Replaces any marker of the same observation.
function updateMarker(markerData) {
  markers.find(({ dataset }) => dataset.insect === `${keyPrefix}${markerData[0]}`)?.remove();
  markers = markers.filter((marker) => marker.isConnected);
  return addMarker(markerData);
}

function handleMarkersChanged(changedMarkers) {
  markers = markers.filter((marker) => marker.isConnected);
  renderMarkers(changedMarkers);
}

function renderMarkers(changedMarkers) {
  for (const marker of changedMarkers) {
    updateColor(marker);
    marker.firstChild.textContent = getDisplayName(marker);
  }
}

// Also clears the selection and any pending insect.
function setAddMode(isEnabled) {
  isAddingInsect = isEnabled;
  getElement("add-insect").setAttribute("aria-pressed", isEnabled);
  svg.classList.toggle("adding", isEnabled);
  if (pendingInsect) pendingInsect.element.remove();
  pendingInsect = null;
  setSelected(markers, false);
  showStatus(isEnabled ? svg.dataset.addHint : "");
}

function placePendingInsect({ x, y }) {
  setAddMode(true);
  // Of the frames that contain the point, the last is drawn on top.
  const frameIndex = frames
    .map((frame) => frame.left <= x && x <= frame.right && frame.top <= y && y <= frame.bottom)
    .lastIndexOf(true);
  const element = appendShape("circle", { cx: x, cy: y, r: NEW_MARKER_RADIUS_MM, "aria-pressed": true });
  pendingInsect = { frameIndex, positionMm: [x, y], element };
}

function savePendingInsect(label) {
  const { frameIndex, positionMm } = pendingInsect;
  setAddMode(true);
  enqueueRequest(
    `${location.pathname}/missed`,
    () => ({ frame_index: frameIndex, position_mm: positionMm, label }),
    (result) => handleAddResponse(result, positionMm),
  );
}

// With an error, `marker` is that of the insect that is at the position already.
function handleAddResponse({ error, marker: markerData }, [x, y]) {
  const marker = markerData && updateMarker(markerData);
  if (error && marker) {
    setAddMode(false);
    setSelected([marker], true);
  } else if (error && !pendingInsect) {
    placePendingInsect({ x, y });
  }
  return !error && marker?.dataset.inNight === "false" ? svg.dataset.notCounted : "";
}

function selectNearestMarker({ x, y }, pxPerMm) {
  const getDistance = (marker) => Math.hypot(marker.cx.baseVal.value - x, marker.cy.baseVal.value - y);
  const [nearest] = markers
    .filter((marker) => getDistance(marker) < Math.max(marker.r.baseVal.value, TAP_RADIUS_PX / pxPerMm))
    .sort((first, second) => getDistance(first) - getDistance(second));
  if (nearest) toggleSelected(nearest);
  else setSelected(markers, false);
  showStatus(nearest ? nearest.textContent : "");
}

function handleTap(pointMm, pxPerMm) {
  if (isAddingInsect) placePendingInsect(pointMm);
  else selectNearestMarker(pointMm, pxPerMm);
}

function handleAnnotation(button) {
  const isLabelButton = "color" in button.dataset;
  const selectedMarkers = getSelectedInsects();
  if (pendingInsect && isLabelButton) savePendingInsect(getButtonAnnotation(button));
  else if (selectedMarkers.length > 0) annotateInsects(selectedMarkers, button, handleMarkersChanged);
}

function loadVisibleFrames(view, pxPerMm) {
  for (const { left, top, right, bottom, hasImage, url, element } of frames) {
    const isVisible = left < view.right && view.left < right && top < view.bottom && view.top < bottom;
    const needsFullImage = hasImage && isVisible && (right - left) * pxPerMm > MAX_THUMBNAIL_WIDTH_PX;
    if (needsFullImage && element.getAttribute("href") !== url) element.setAttribute("href", url);
  }
}

if (svg) {
  const plate = JSON.parse(getElement("plate-data").textContent);
  frames = plate.frames.map(addFrame);
  keyPrefix = plate.keyPrefix;
  plate.markers.forEach(addMarker);
  const boundsMm = {
    left: Math.min(...frames.map((frame) => frame.left)),
    top: Math.min(...frames.map((frame) => frame.top)),
    right: Math.max(...frames.map((frame) => frame.right)),
    bottom: Math.max(...frames.map((frame) => frame.bottom)),
  };
  const viewport = createViewport(svg, boundsMm, { onTap: handleTap, onViewChange: loadVisibleFrames });
  getElement("zoom-in").addEventListener("click", () => viewport.zoomBy(2));
  getElement("zoom-out").addEventListener("click", () => viewport.zoomBy(0.5));
  getElement("add-insect").addEventListener("click", () => setAddMode(!isAddingInsect));
  addAnnotationListener(handleAnnotation);
}
