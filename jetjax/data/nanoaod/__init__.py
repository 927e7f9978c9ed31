"""The conventions of CMS NanoAOD, shared by the file reader and by coffea's NanoEvents."""
