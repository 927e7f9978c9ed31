"""One public function per command. Only workflows combine host-side and device-side modules."""
