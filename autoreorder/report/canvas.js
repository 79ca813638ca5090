// Draws what `view` shows. A pixel is painted about once, however many bars share it.
const canvas = document.getElementById("timeline");
const pen = canvas.getContext("2d");
const view = { region: entry, from: 0, to: 1, chosen: null, isSearching: false, rows: [] };
const [GUTTER, AXIS, TITLE, LANE, MEMORY, GAP] = [104, 20, 24, 28, 64, 4];
const [INK, MUTED, WASH] = ["#1c2430", "#647084", "#f4f6f9"];

let plotWidth = 1;
const toX = (moment) => GUTTER + ((moment - view.from) / (view.to - view.from)) * plotWidth;
const toMoment = (x) => view.from + ((x - GUTTER) / plotWidth) * (view.to - view.from);
const runsInView = () => data.orders.map((order) => order.regions[view.region]);

function layOut() {
  let top = AXIS;
  view.rows = [];
  const add = (row, height) => {
    view.rows.push({ ...row, top, height });
    top += height + GAP;
  };
  runsInView().forEach((run, at) => {
    add({ title: data.orders[at].label, run }, TITLE - GAP);
    run.lanes.forEach((bars, lane) => {
      const name = data.regions[view.region].lanes[lane];
      if (bars.length || lane === 0) add({ name, bars, pauses: lane === 0 ? run.pauses : [] }, LANE);
    });
    add({ name: "memory", memory: run.memory }, MEMORY);
    top += GAP;
  });
  canvas.style.height = `${top}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, top * devicePixelRatio];
  plotWidth = canvas.clientWidth - GUTTER;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";
}

function write(text, x, y, colour, style = "12px") {
  pen.font = `${style} system-ui, sans-serif`;
  pen.fillStyle = colour;
  pen.fillText(text, x, y);
}

function draw() {
  pen.clearRect(0, 0, canvas.width, canvas.height);
  drawAxis();
  for (const row of view.rows) {
    if (row.title) {
      drawTitle(row);
      continue;
    }
    write(row.name, 0, row.top + LANE / 2, MUTED);
    pen.fillStyle = WASH;
    pen.fillRect(GUTTER, row.top, plotWidth, row.height);
    if (row.memory) drawMemory(row);
    else [row.bars, row.pauses].forEach((bars) => drawBars(bars, row));
  }
}

function drawTitle({ title, run, top }) {
  const waited = run.pauses.reduce((sum, pause) => sum + pause.end - pause.begin, 0);
  const outside = Object.keys(run.bodies).length ? " outside loops" : "";
  write(title, 0, top + 12, INK, "600 14px");
  write(`${formatTime(run.time)} · waits ${formatTime(waited)}${outside} · peak ${formatSize(run.peak)}`, GUTTER, top + 12, INK);
}

function drawAxis() {
  const rough = ((view.to - view.from) * 110) / plotWidth;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  for (let tick = Math.ceil(view.from / step); tick * step <= view.to; tick++) {
    const x = Math.round(toX(tick * step));
    if (x < GUTTER + plotWidth - 60) write(tick ? formatTime(tick * step, 6) : "0", x + 4, 8, MUTED, "11px");
    pen.fillRect(x, 2, 1, AXIS - 6);
  }
}

function drawBars(bars, { top, height }) {
  let painted = -1;
  for (let at = firstReaching(bars, view.from); at < bars.length && bars[at].begin <= view.to; at++) {
    const bar = bars[at];
    const [left, right] = [Math.max(toX(bar.begin), GUTTER), Math.min(toX(bar.end), GUTTER + plotWidth)];
    const standsOut = bar.label === view.chosen || (view.isSearching && bar.label.matches);
    if (right < painted + 0.25 && !standsOut) continue;
    painted = right;
    const width = right - left;
    pen.globalAlpha = bar.label.matches ? 1 : 0.16;
    pen.fillStyle = COLOURS[bar.category];
    pen.fillRect(left, top, width > 5 ? width - 1 : Math.max(width, standsOut ? 1 : 0.25), height);
    if (width > 44) drawName(bar, left, width, top + height / 2);
    pen.globalAlpha = 1;
    if (bar.label === view.chosen) {
      [pen.strokeStyle, pen.lineWidth] = [INK, 2];
      pen.strokeRect(left, top - 1, width, height + 2);
    }
  }
}

function drawName({ label, wait, category }, left, width, middle) {
  const name = wait ? wait.reason : label.callees ? `▸ ${label.name} × ${label.trips}` : label.name;
  const room = Math.floor((width - 8) / 6.4);
  const colour = ["other kernel", "reduce-scatter"].includes(category) ? INK : "#fff";
  write(name.length > room ? `${name.slice(0, room - 1)}…` : name, left + 4, middle, colour, "11px");
}

function drawMemory({ memory, top, height }) {
  const peak = Math.max(...runsInView().map((run) => run.peak), 1);
  const showsLimit = data.limit !== null && data.limit < 4 * peak; // a far limit would flatten the curve
  const toY = (bytes) => top + height - (bytes / Math.max(peak, showsLimit ? data.limit : 0)) * (height - 4);
  const highest = new Float64Array(Math.ceil(plotWidth));
  for (let at = firstReaching(memory, view.from); at < memory.length && memory[at].begin <= view.to; at++) {
    const { begin, end, bytes } = memory[at];
    const last = Math.min(toX(end) - GUTTER, highest.length - 1);
    for (let x = Math.max(Math.floor(toX(begin) - GUTTER), 0); x <= last; x++) highest[x] = Math.max(highest[x], bytes);
  }
  pen.beginPath();
  pen.moveTo(GUTTER, top + height);
  highest.forEach((bytes, x) => pen.lineTo(GUTTER + x, toY(bytes)));
  pen.lineTo(GUTTER + plotWidth, top + height);
  pen.fillStyle = "#b9cbe6";
  pen.fill();
  if (data.limit === null) return;
  pen.fillStyle = INK;
  for (let x = 0; showsLimit && x < plotWidth - 4; x += 8) pen.fillRect(GUTTER + x, Math.round(toY(data.limit)), 4, 1);
  write(`limit ${formatSize(data.limit)}`, 0, top + LANE / 2 + 16, MUTED, "11px");
}

// The bar or the step of memory under a point, with two pixels of tolerance.
function spanAt(x, y) {
  const row = view.rows.find(({ top, height }) => y >= top && y < top + height);
  if (!row || row.title || x < GUTTER) return null;
  const moment = toMoment(x);
  const distance = (span) => Math.max(span.begin - moment, moment - span.end, 0);
  const near = (row.memory ? [row.memory] : [row.pauses, row.bars]).flatMap((spans) => {
    const at = firstReaching(spans, moment);
    return spans.slice(Math.max(at - 1, 0), at + 1);
  });
  return near.filter((span) => distance(span) <= toMoment(x + 2) - moment).sort((a, b) => distance(a) - distance(b))[0] ?? null;
}
