"""The templates that the planner chooses among. Each has a module here and a Jinja file."""

from normc.schedules.templates.base import Template
from normc.schedules.templates.column import Column
from normc.schedules.templates.persistent import Persistent
from normc.schedules.templates.row import Row

TEMPLATES: list[type[Template]] = [Row, Column, Persistent]
