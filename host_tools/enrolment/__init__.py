"""Makes devices part of the fleet: the broker, enrolment over ssh or by file, the register."""
