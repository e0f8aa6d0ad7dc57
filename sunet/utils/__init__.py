"""What every layer needs: errors, logs, devices, threads and tables."""
