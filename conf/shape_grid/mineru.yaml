# The detector's 900 sizes at batch 1, and the recogniser's widths by `step` at batch 1 to 6.
min_side: 32
axes:
  lines: {min: 1, max: 6}
  line_width: {min: 320, max: 2560, step: "${shape_grid.step}"}
