"""Networks from NIR, SpikingJelly and snnTorch, quantised; and models back out."""
