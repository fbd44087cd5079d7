"""What a job runs and where: devices, models and shapes. The `*_settings` modules import no torch."""
