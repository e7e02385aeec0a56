"""What every process needs: settings, logs, threads, the clock and the disk."""
