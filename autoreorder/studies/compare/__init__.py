"""Checks predictions against traces: did it help, and was the prediction right?"""
