"""What only fine-tuning in stages needs, as vits_finetune does. The trainer sees it through hook.py."""
