# Nine convolutions, for a quick smoke test. Warming them does next to nothing for MinerU.
networks:
  main:
    build: {_target_: runner.workload.mock_ocr.MockOcr}
    inputs:
      - shape: [batch, 3, height, width]
