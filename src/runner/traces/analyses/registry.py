"""Every analysis that the profile stage writes as a table of its own."""

from runner.traces.analyses.table_analysis import MEMORY

TABLE_ANALYSES = {analysis.file: analysis for analysis in (MEMORY,)}
