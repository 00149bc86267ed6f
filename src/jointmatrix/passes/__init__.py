"""Passes: functions that check or rewrite a whole program, between the frontend and a back end."""
