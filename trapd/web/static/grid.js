// The grid of crops on the review and audit pages.

import {
  addAnnotationListener,
  annotateInsects,
  getDisplayName,
  getSelectedInsects,
  setSelected,
  toggleSelected,
  updateColor,
  waitUntilSaved,
} from "./annotations.js";

const getElement = (id) => document.getElementById(id);
let cells = [...document.querySelectorAll("#grid button")];
const getCellsInState = (state) => cells.filter((cell) => cell.dataset.state === state);
const isAudit = Boolean(getElement("audit-pending"));
// The cell at which a shift-click range starts.
let anchorIndex = 0;

function renderCells(changedCells) {
  for (const cell of changedCells) {
    if (isAudit && cell.dataset.state !== "reviewed") cell.dataset.label = "";
    updateColor(cell);
    cell.querySelector(".label-name").textContent = getDisplayName(cell);
  }
}

function handleCellsChanged(changedCells) {
  cells = cells.filter((cell) => cell.isConnected);
  renderCells(changedCells);
  if (!isAudit) return;
  if (!renderAuditProgress()) getElement("audit-complete").hidden = true;
  else if (getElement("audit-complete").hidden) reloadAudit();
}

// Only the station can report completion, since a recount or a sweep may have invalidated the audit.
async function reloadAudit() {
  await waitUntilSaved();
  if (renderAuditProgress()) location.replace(location.pathname);
}

// Returns whether the annotations on the page complete the audit.
function renderAuditProgress() {
  const pendingCount = getCellsInState("unreviewed").length;
  const maxUncertainCount = getElement("audit-invalid").dataset.maxUncertainFraction * cells.length;
  const isInvalid = getCellsInState("uncertain").length > maxUncertainCount;
  getElement("pending-count").textContent = pendingCount;
  getElement("audit-pending").hidden = pendingCount === 0;
  getElement("audit-invalid").hidden = !isInvalid;
  if (pendingCount === 0) scrollTo(0, 0);
  return pendingCount === 0 && !isInvalid;
}

function handleArrowKey(event) {
  const columnCount = getComputedStyle(getElement("grid")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
  if (!step || event.altKey || event.target.matches("select")) return;
  event.preventDefault();
  const focusedIndex = cells.indexOf(document.activeElement);
  const targetCell = cells[focusedIndex < 0 ? anchorIndex : focusedIndex + step];
  if (!targetCell) return;
  targetCell.focus();
  if (event.shiftKey) setSelected([cells[Math.max(focusedIndex, 0)], targetCell], true);
}

function handleCellClick(event) {
  const index = cells.indexOf(event.currentTarget);
  if (event.shiftKey) setSelected(cells.slice(Math.min(anchorIndex, index), Math.max(anchorIndex, index) + 1), true);
  else toggleSelected(cells[index]);
  anchorIndex = index;
}

// With no selection, a shortcut annotates the focused cell and focuses the next.
function handleAnnotation(button, isFromKeyboard) {
  const selectedCells = getSelectedInsects();
  const focusedIndex = cells.indexOf(document.activeElement);
  if (selectedCells.length > 0) {
    annotateInsects(selectedCells, button, handleCellsChanged);
  } else if (isFromKeyboard && focusedIndex >= 0) {
    annotateInsects([cells[focusedIndex]], button, handleCellsChanged);
    (cells[focusedIndex + 1] || cells[focusedIndex]).focus();
  }
}

// An annotation can move an insect out of the filtered list, so the offset advances only by those still in it.
async function openNextPage(event) {
  event.preventDefault();
  if (!(await waitUntilSaved())) return;
  const url = new URL(getElement("next-page").href);
  const label = url.searchParams.get("label");
  let remainingCount = getCellsInState("unreviewed").length;
  if (url.searchParams.get("done")) {
    const relabeledCount = cells.filter((cell) => label && cell.dataset.label !== label).length;
    remainingCount = Math.max(cells.length - remainingCount - relabeledCount, 0);
  }
  url.searchParams.set("start", Number(url.searchParams.get("start")) + remainingCount);
  location.href = url;
}

// Waiting ensures that an annotation in flight is not overwritten by one for this selection.
async function selectUnreviewed() {
  await waitUntilSaved();
  setSelected(getCellsInState("unreviewed"), true);
}

// The choice lasts for the next pages too.
function toggleEnlarged() {
  const isEnlarged = getElement("grid").classList.toggle("enlarged");
  getElement("enlarge").setAttribute("aria-pressed", isEnlarged);
  sessionStorage.setItem("enlarged", isEnlarged);
}

const filterForm = getElement("filter");
if (filterForm) filterForm.addEventListener("change", () => filterForm.submit());
if (getElement("next-page")) getElement("next-page").addEventListener("click", openNextPage);
if (cells.length > 0) {
  if (!getElement("annotation-bar").hidden) for (const cell of cells) cell.addEventListener("click", handleCellClick);
  getElement("enlarge").addEventListener("click", toggleEnlarged);
  if (sessionStorage.getItem("enlarged") === "true") toggleEnlarged();
  getElement("select-unreviewed").addEventListener("click", selectUnreviewed);
  getElement("select-none").addEventListener("click", () => setSelected(cells, false));
  document.addEventListener("keydown", handleArrowKey);
  addAnnotationListener(handleAnnotation);
  renderCells(cells);
}
if (isAudit) getElement("audit-complete").hidden = !renderAuditProgress();
