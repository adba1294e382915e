"""What bench/gpu.sh does: packing a kit, and running the stages."""
