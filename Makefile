# ONNX Runtime has no build for Python 3.15 yet. A Jetson has only its own, older one.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
DATA ?= ../shared/data
BIN := .venv/bin
# At least the core-minutes that the starter's detector and first stage took on the same computer.
PEER_MINUTES ?= 180
OFFLINE := unshare --map-root-user --net
# Some benchmarks load ONNX Runtime before trapd can disable its telemetry.
export ORT_DISABLE_TELEMETRY := 1
# Most tests wait on a simulated rig, so more of them than cores run at once. Spare threads would only spin.
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1
PYTEST_OPTIONS := --numprocesses 4 --dist worksteal -m "not long and not release"
ALL_EXTRAS := '.[dev,genicam,office,train]'
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test lint test-tools release-check lock starter plc-program docs schemas bench bench-learning bench-robustness bench-station bench-office bench-methods endurance

demo: .venv/demo.ready
	$(BIN)/trapd demo

test: lint test-tools
	$(BIN)/python -m compileall -q trapd firmware_bridge models training
	$(ONE_THREAD) $(BIN)/pytest $(PYTEST_OPTIONS)

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports --no-logo

test-tools:
	@PATH="$$PATH:/usr/sbin"; for tool in mosquitto mosquitto_sub mbpoll systemd-analyze unshare chromium; do command -v $$tool >/dev/null || \
	{ $(AS_ROOT) apt-get update && $(AS_ROOT) apt-get install -y mosquitto mosquitto-clients mbpoll systemd util-linux chromium; exit; }; done

release-check: .venv/dev.ready .venv-jetpack-6/ready test-tools
	$(BIN)/pytest -m release
	.venv-jetpack-6/bin/python -m compileall -q trapd firmware_bridge
	$(ONE_THREAD) .venv-jetpack-6/bin/pytest $(PYTEST_OPTIONS) --ignore tests/training --ignore tests/test_docs.py

# Takes the latest release of each library. Other versions of Python are left free.
lock:
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/pip install --quiet --editable $(ALL_EXTRAS)
	.venv-lock/bin/pip freeze --exclude-editable | sed "s/$$/; python_version == '$$(cat .python-version)'/" > constraints.txt
	rm -r .venv-lock

starter: .venv/dev.ready
	$(BIN)/trapd-train starter --data $(DATA) --out models/trapd_models/starter

plc-program: .venv/demo.ready
	$(BIN)/python -c "from trapd_bridge import config, program; \
	print(program.generate_instruction_list(config.RigConfig(plc={'address': 'unused'})), end='')" > firmware_bridge/trapd_rig.il

docs schemas: .venv/dev.ready
	$(BIN)/python docs/generate_reference.py

bench: runs/peer/yolo26n-800.onnx
	$(BIN)/python benchmarks/frame_speed.py $(DATA) runs/peer
	PYTHONPATH=runs/peer/lib $(OFFLINE) $(BIN)/python benchmarks/plate_speed.py $(DATA) runs/peer
	$(BIN)/python benchmarks/sweep_speed.py ascii:snapshot ascii:stream rtu:snapshot
	$(BIN)/python benchmarks/sweep_accuracy.py $(DATA)

bench-learning: .venv/dev.ready
	$(BIN)/python benchmarks/adaptation.py $(DATA)
	$(BIN)/python benchmarks/fleet_learning.py $(DATA)
	$(BIN)/python benchmarks/learning_curve.py $(DATA) --results runs/learning-curve

bench-robustness: .venv/dev.ready
	$(BIN)/python benchmarks/robustness.py $(DATA)

bench-station: .venv/dev.ready test-tools
	$(BIN)/python benchmarks/station_speed.py
	$(BIN)/python benchmarks/web_speed.py
	$(BIN)/python benchmarks/directory_speed.py
	$(BIN)/python benchmarks/directory_station_speed.py backlog
	$(BIN)/python benchmarks/directory_station_speed.py idle

bench-office: .venv/dev.ready test-tools
	$(BIN)/python benchmarks/office_speed.py
	$(BIN)/python benchmarks/dashboard_speed.py
	$(BIN)/python benchmarks/analysis_speed.py
	$(BIN)/python benchmarks/import_speed.py
	$(BIN)/python benchmarks/pool_speed.py
	$(BIN)/python benchmarks/fleet_deploy.py
	$(OFFLINE) $(BIN)/python benchmarks/network_traffic.py

# Days on two cores; it resumes after an interruption.
bench-methods: .venv/dev.ready
	$(BIN)/python benchmarks/methods.py $(DATA) runs/methods
	$(BIN)/python benchmarks/color_svm.py $(DATA)/rice-pests

endurance: .venv/dev.ready test-tools
	$(BIN)/python benchmarks/endurance.py idle
	$(BIN)/python benchmarks/endurance.py soak
	$(BIN)/pytest -s -m long
	TRAPD_KILLS=200 $(BIN)/pytest -s tests/integration/test_crash_recovery.py

# The peer is AGPL and contacts outside hosts. It stays out of .venv, and runs with no network.
runs/peer/yolo26n-800.onnx: | .venv/dev.ready
	$(BIN)/pip install --quiet --target runs/peer/lib --no-deps --requirement benchmarks/peer-requirements.txt
	$(BIN)/python benchmarks/peer_data.py $(DATA) runs/peer/data
	cd runs/peer && YOLO_OFFLINE=true YOLO_AUTOINSTALL=false YOLO_CONFIG_DIR=$$PWD PYTHONPATH=lib \
	$(OFFLINE) ../../$(BIN)/python ../../benchmarks/peer_train.py $(PEER_MINUTES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/dev.ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable $(ALL_EXTRAS)
	touch $@ .venv/demo.ready

.venv-jetpack-6/ready: pyproject.toml
	python3.10 -m venv .venv-jetpack-6
	.venv-jetpack-6/bin/pip install --quiet --editable '.[dev,genicam,office]' 'numpy<2'
	touch $@
