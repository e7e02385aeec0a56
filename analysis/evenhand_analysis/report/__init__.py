"""From a phase's aggregates to its report: comparisons, guardrails, health checks and the verdict."""
