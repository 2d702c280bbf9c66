// Pans and zooms an SVG's viewBox by drag, pinch, wheel and arrow keys.

// A pointer that moves further than this is a drag, not a tap.
const MAX_TAP_TRAVEL_PX = 8;
const MIN_VIEW_WIDTH_MM = 12;
const WHEEL_ZOOM_FACTOR = 1.25;
const PAN_BY_KEY_PX = { ArrowLeft: [40, 0], ArrowRight: [-40, 0], ArrowUp: [0, 40], ArrowDown: [0, -40] };

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const getPointerDistance = (first, second) =>
  Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY);

// The bounds are in millimeters. Calls `onViewChange(viewBounds, pxPerMm)` and `onTap(point, pxPerMm)`.
export function createViewport(svg, { left, top, right, bottom }, { onViewChange, onTap }) {
  const center = { x: (left + right) / 2, y: (top + bottom) / 2 };
  // The latest event of each pointer that is down, by pointer id.
  const activePointers = new Map();
  let pxPerMm = getFitScale();
  let travelPx = 0;

  function getFitScale() {
    const rect = svg.getBoundingClientRect();
    return Math.min(rect.width / (right - left), rect.height / (bottom - top));
  }

  function updateViewBox() {
    const rect = svg.getBoundingClientRect();
    const width = rect.width / pxPerMm;
    const height = rect.height / pxPerMm;
    center.x = clamp(center.x, left, right);
    center.y = clamp(center.y, top, bottom);
    const x = center.x - width / 2;
    const y = center.y - height / 2;
    svg.setAttribute("viewBox", [x, y, width, height].join(" "));
    onViewChange({ left: x, top: y, right: x + width, bottom: y + height }, pxPerMm);
  }

  function getPointMm({ clientX, clientY }) {
    const rect = svg.getBoundingClientRect();
    return {
      x: center.x + (clientX - rect.left - rect.width / 2) / pxPerMm,
      y: center.y + (clientY - rect.top - rect.height / 2) / pxPerMm,
    };
  }

  function zoomBy(factor, pivot = { ...center }) {
    const minScale = getFitScale();
    const maxScale = Math.max(svg.getBoundingClientRect().width / MIN_VIEW_WIDTH_MM, minScale);
    const ratio = clamp(pxPerMm * factor, minScale, maxScale) / pxPerMm;
    center.x = pivot.x + (center.x - pivot.x) / ratio;
    center.y = pivot.y + (center.y - pivot.y) / ratio;
    pxPerMm *= ratio;
    updateViewBox();
  }

  function panBy(xPx, yPx) {
    center.x -= xPx / pxPerMm;
    center.y -= yPx / pxPerMm;
    updateViewBox();
  }

  svg.addEventListener("pointerdown", (event) => {
    // A second pointer starts a pinch, which never ends as a tap.
    travelPx = activePointers.size > 0 ? Infinity : 0;
    activePointers.set(event.pointerId, event);
    svg.setPointerCapture(event.pointerId);
  });
  svg.addEventListener("pointermove", (event) => {
    const previousEvent = activePointers.get(event.pointerId);
    if (!previousEvent) return;
    const otherPointer = [...activePointers.values()].find((pointer) => pointer !== previousEvent);
    activePointers.set(event.pointerId, event);
    travelPx += getPointerDistance(event, previousEvent);
    if (otherPointer) {
      const previousSpanPx = getPointerDistance(previousEvent, otherPointer) || 1;
      zoomBy(getPointerDistance(event, otherPointer) / previousSpanPx, getPointMm(otherPointer));
    } else {
      panBy(event.clientX - previousEvent.clientX, event.clientY - previousEvent.clientY);
    }
  });
  svg.addEventListener("pointerup", (event) => {
    const wasActive = activePointers.delete(event.pointerId);
    if (wasActive && travelPx < MAX_TAP_TRAVEL_PX) onTap(getPointMm(event), pxPerMm);
  });
  svg.addEventListener("pointercancel", (event) => activePointers.delete(event.pointerId));
  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoomBy(event.deltaY < 0 ? WHEEL_ZOOM_FACTOR : 1 / WHEEL_ZOOM_FACTOR, getPointMm(event));
  });
  svg.addEventListener("keydown", (event) => {
    if (event.key in PAN_BY_KEY_PX) panBy(...PAN_BY_KEY_PX[event.key]);
    else if (event.key === " ") onTap({ ...center }, pxPerMm);
    else return;
    event.preventDefault();
  });
  addEventListener("resize", () => zoomBy(1));
  updateViewBox();
  return { zoomBy };
}
