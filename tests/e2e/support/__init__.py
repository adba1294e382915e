"""What the end-to-end tests share. Expected values come from torch, never from tpload."""
