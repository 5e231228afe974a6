# The built-in presets. An operator's --presets file has the same form.
# Without `text` or `messages`, the form of a record is recognised as in any other source.
format_version: 1
presets:
  perfectblend:
    location: mlabonne/open-perfectblend
    split: train
    messages: conversations
  ultrachat:
    aliases: [ultrachat-200k]
    location: HuggingFaceH4/ultrachat_200k
    split: train_sft
    split_aliases: {train: train_sft, test: test_sft}
    messages: messages
  magpie:
    location: Magpie-Align/Magpie-Pro-MT-300K-v0.1
    split: train
    messages: conversations
  nemotron-post-training-v2:
    location: nvidia/Nemotron-Post-Training-Dataset-v2
    split: stem+chat+math+code
    messages: messages
  open-platypus:
    location: garage-bAInd/Open-Platypus
    split: train
    description: "Alpaca form: instruction, input, output"
  evolcodealpaca:
    location: theblackcat102/evol-codealpaca-v1
    split: train
    description: "Alpaca form: instruction, output"
  opencode-instruct:
    location: nvidia/OpenCodeInstruct
    split: train
    text: "{input}\n\n{output}"
  open-code-reasoning:
    location: nvidia/OpenCodeReasoning
    config: split_0
    split: split_0
    text: "{input}\n{output}"
  open-math-reasoning:
    location: nvidia/OpenMathReasoning
    split: cot
    text: "{problem}\n{generated_solution}"
  gsm8k:
    location: openai/gsm8k
    config: main
    split: train
    text: "Question: {question}\nAnswer: {answer}"
  mbpp:
    location: google-research-datasets/mbpp
    split: train+validation+test
    text: "{text}{code}"
  pile-10k:
    location: NeelNanda/pile-10k
    split: train
    text: text
  c4:
    location: allenai/c4
    config: en
    split: train
    text: text
  wikitext:
    location: Salesforce/wikitext
    config: wikitext-2-raw-v1
    split: train
    text: text
  fineweb-edu:
    location: HuggingFaceFW/fineweb-edu
    config: sample-10BT
    split: train
    text: text
  ultra-fineweb:
    location: openbmb/Ultra-FineWeb
    split: en
    text: content
  cci3-hq:
    location: BAAI/CCI3-HQ
    split: train
    text: text
  new-title-chinese:
    location: madao33/new-title-chinese
    split: train
    text: content
  cnn-dailymail:
    location: abisee/cnn_dailymail
    config: 3.0.0
    split: train
    text: article
  flickr30k:
    location: lmms-lab/flickr30k
    split: test
    description: "image, with its first caption as the answer"
  peoples-speech:
    location: MLCommons/peoples_speech
    config: test
    split: test
    description: "audio, with its text"
  audiocaps:
    location: https://raw.githubusercontent.com/cdjkim/audiocaps/master/dataset2.0/train.csv
    text: caption
