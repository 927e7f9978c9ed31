"""Event generation with Pythia 8, detector simulation, and jet clustering with FastJet."""
