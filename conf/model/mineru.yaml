# MinerU's OCR networks: from MinerU where it is installed, else the same convolutions from transformers.
# Each runs in MinerU's own type: in MinerU 4 float32, but float16 for the recogniser on an accelerator.
application: MinerU
full_grid: mineru_full
networks:
  detector:
    build: {_target_: runner.workload.mineru.detector}
    classes: [BaseModel, PPOCRV6SmallDetForObjectDetection]
    inputs:
      - shape: [batch, 3, height, width]
    multiple_of: {height: 32, width: 32}
    receives:
      batch: {min: 1, max: 16}
      height: {min: 32, max: 960, step: 32}
      width: {min: 32, max: 960, step: 32}
  recognizer:
    build: {_target_: runner.workload.mineru.recognizer}
    classes: [BaseModel, PPOCRV6SmallRecForTextRecognition]
    inputs:
      - shape: [lines, 3, 48, line_width]
    receives:
      lines: {min: 1, max: 6}
      line_width: {min: 320, max: 2560}
