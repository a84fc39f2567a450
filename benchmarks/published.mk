# `make bench`: the runs behind docs/benchmarks.md. Each leaves its tables in build/bench, and is not run again
# while that file exists. The page also says where the corpora and the separately installed peers come from.
DATA ?= ../shared/data
RESULTS ?= build/bench

# These need the machine to themselves.
TIMED := minilm bert streaming families zero_shot sparse documents bart finetune lora answers ranks \
	$(if $(FLAIR),flair) prepare loader serve sizing forecast covariates spark
# These measure memory, results and CPU time.
UNTIMED := integers smallest weights reuse_growth cloud conll tagger_growth classifiers plain_loop \
	gigabyte forecast_accuracy forecast_pools backtest spark_growth estimates install promises
BENCHMARKS ?= $(TIMED) $(UNTIMED)

run_minilm := speed.py --embedders minilm --parts speed memory --rounds 7 --chart $(RESULTS)/memory-and-speed.svg
run_bert := speed.py --embedders bert --parts speed
run_streaming := streaming.py --rounds 2
run_families := families.py --parts long decoder --rounds 1
run_zero_shot := zero_shot.py --dtypes float32
run_documents := documents.py --parts index
run_bart := streamed_models.py zero-shot
run_finetune := streamed_models.py finetune
run_lora := train_tasks.py lora
run_answers := train_tasks.py answers --batch-size 4
run_ranks := train_ranks.py speed small
run_flair := train_peers.py
run_prepare := prepare.py --parts text qa --rounds 2
run_loader := loader.py --only speed memory
run_serve := serve.py --parts speed crowd overload --seconds 20 $(if $(INFINITY),--infinity $(INFINITY))
run_sizing := serve_production.py
run_forecast := forecast.py --parts speed --series 3000
run_covariates := forecast_groups.py --parts makers
run_spark := spark.py speed --jobs 1 --turns 2
run_integers := families.py --parts integers entities
run_reuse_growth := documents.py --parts rows files
run_conll := train.py conll
run_tagger_growth := train.py growth
run_classifiers := train_tasks.py classifier classes
run_plain_loop := streamed_models.py plain
run_gigabyte := prepare.py --parts gigabyte
run_forecast_accuracy := forecast.py --parts accuracy
run_forecast_pools := forecast.py --parts pools
run_backtest := forecast_groups.py --parts smallest,backtest --points 512
run_spark_growth := spark.py growth
run_estimates := estimates.py --parts default checkpoints --held-out
run_promises := promises.py --runs 500 --kills 150

bench: $(BENCHMARKS:%=$(RESULTS)/%.md)

$(RESULTS)/%.md: export ORT_DISABLE_TELEMETRY := 1
$(RESULTS)/flair.md: export PYTHONPATH := $(FLAIR):$(PYTHONPATH)
$(RESULTS)/%.md: | .venv/has-bench
	mkdir -p $(@D)
	$(BIN)/python benchmarks/$(or $(run_$*),$*.py) --data $(DATA) $(if $(JUDGE),--judge $(JUDGE)) > $@.part
	mv $@.part $@
	cat $@
