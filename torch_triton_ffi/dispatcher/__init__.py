"""What every op of ours, visible or hidden, needs from torch's dispatcher."""
