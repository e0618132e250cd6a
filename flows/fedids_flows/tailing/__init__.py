"""Live sources for a sensor: growing logs, nfcapd directories and network interfaces."""
